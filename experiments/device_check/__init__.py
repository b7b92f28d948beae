"""Checks and times capsjax on this machine's accelerator, in one command with no network."""
