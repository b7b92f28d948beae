"""The speed and memory benchmark: `make bench`."""
