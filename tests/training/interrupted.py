"""Runs the command line, and signals itself at an awkward moment."""

import os
import shutil
import signal
import sys

import numpy as np

from capsjax.cli import main
from capsjax.training._monitor import Monitor

name, moment = sys.argv[1].split(" ", 1)


def signal_after(owner, attribute, condition):
    original = getattr(owner, attribute)

    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        if condition(*args):
            os.kill(os.getpid(), getattr(signal, name))
        return result

    setattr(owner, attribute, wrapper)


if moment == "between rows":
    signal_after(Monitor, "advance", lambda _, step: step % 2 and step > 2)
elif moment == "during a save":  # The arrays are written, but the folder has no name yet.
    signal_after(np, "savez", lambda *_: True)
else:
    shutil.rmtree = lambda *_, **__: None
    signal_after(shutil, "rmtree", lambda path: str(path).endswith(".superseded"))
sys.exit(main(sys.argv[2:]))
