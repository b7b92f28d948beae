"""Lets `python -m capsjax` stand in for the `capsjax` command."""

import sys

from capsjax.cli import main

if __name__ == "__main__":
    sys.exit(main())
