"""`python -m pipeactor.stage`: one rank in a process of its own."""

import os
import sys

if __name__ == "__main__":
    # Each rank traces init, so all must order a set alike. Python reads this only at its start.
    if not os.environ.get("PYTHONHASHSEED"):
        env = os.environ | {"PYTHONHASHSEED": "0"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)

    from pipeactor.stage.main import main

    main()
