"""`python -m experiments.bench`."""

import tyro

from experiments.bench.run import main

if __name__ == "__main__":
    tyro.cli(main)
