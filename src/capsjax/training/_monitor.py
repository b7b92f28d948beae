"""Progress reports: the progress bar, or lines of a log, and TensorBoard."""

import contextlib
import datetime
import importlib.util
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from capsjax._errors import InputError
from capsjax._text import printable


def check_tensorboard() -> None:
    """Require the optional logging library."""
    if importlib.util.find_spec("tensorboardX") is None:
        raise InputError("TensorBoard logging needs tensorboardX: pip install tensorboardX")


class Monitor:
    """Reports on standard error."""

    def __init__(
        self, *, show: bool, tensorboard: Path | None = None, figure: str = "loss"
    ) -> None:
        self._tensorboard, self._writer, self._figure = tensorboard, None, figure
        self._console = Console(
            stderr=True, quiet=not show, markup=False, highlight=False, emoji=False
        )
        self._bar = progress.Progress(
            progress.BarColumn(None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not (show and self._console.is_terminal),
            refresh_per_second=2,
        )
        self._first: tuple[int, float] | None = None
        self._loss = self._pace = ""

    @contextlib.contextmanager
    def following(self, start: int, steps: int, batch_size: int) -> Iterator[None]:
        """Follow the steps from `start` to `steps`."""
        self._steps, self._batch_size = steps, batch_size
        self._task = self._bar.add_task("compiling", total=steps, completed=start)
        if start:
            self.say(f"Resuming from step {start}.")
        with contextlib.ExitStack() as stack:
            if self._tensorboard is not None:
                from tensorboardX import SummaryWriter

                writer = SummaryWriter(str(self._tensorboard), purge_step=start + 1)
                self._writer = stack.enter_context(writer)
            if not self._bar.disable:
                stack.enter_context(self._bar)
            yield

    def say(self, text: str) -> None:
        """Show some lines of text."""
        self._console.print("\n".join(map(printable, text.split("\n"))), soft_wrap=True)

    def advance(self, step: int) -> None:
        """Note that a step is under way."""
        self._bar.update(self._task, completed=step, description=f"{self._loss}  {self._pace}")

    def finished(self, step: int) -> None:
        """Note that a step has just ended. The rate counts from the end of the first."""
        now = time.perf_counter()
        self._first = self._first or (step, now)
        if step > self._first[0]:
            rate = (step - self._first[0]) / (now - self._first[1])
            left = datetime.timedelta(seconds=round((self._steps - step) / rate))
            self._pace = f"{rate * self._batch_size:,.0f} examples/s  {left} left"

    def report(self, row: Mapping[str, Any]) -> None:
        """Show a row of metrics."""
        self._loss = f"loss {row['loss']:.4f}"
        line = f"step {row['step']}/{self._steps}  {self._loss}"
        validates = "validation_loss" in row
        score = row.get(f"validation_{self._figure}")
        if validates:
            line += f"  validation loss {row['validation_loss']:.4f}"
        if score is not None and self._figure != "loss":
            form = ".2%" if "accuracy" in self._figure else ".4f"
            line += f", {self._figure.replace('_', ' ')} {score:{form}}"
        if self._bar.disable:
            self.say(f"{line}  {self._pace}".rstrip())
        elif validates:
            self.say(line)
        if self._writer is not None:
            for name in row.keys() - {"step"}:
                self._writer.add_scalar(name, row[name], row["step"])
