"""`python -m pipeactor` is the `pipeactor` command."""

import sys

from pipeactor.cli import main

if __name__ == "__main__":
    sys.exit(main())
