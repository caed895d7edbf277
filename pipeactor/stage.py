"""`python -m pipeactor.stage`: one rank in a process of its own."""

from pipeactor.worker.process.main import main

if __name__ == "__main__":
    main()
