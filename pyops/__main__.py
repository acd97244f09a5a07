"""`python -m pyops` is the `pyops` command."""

import sys

from pyops.cli import main

if __name__ == "__main__":
    sys.exit(main())
