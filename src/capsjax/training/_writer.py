"""Writes a run's files on another thread, so that the devices need not wait for the disk."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Writer:
    """Runs actions in the order given. After one fails, the rest are dropped."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[object]] = collections.deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def submit(self, action: Callable[..., object], *args: Any) -> None:
        """Queue an action, and raise the error of any that has failed by now."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        before = self._pending[-1] if self._pending else None
        self._pending.append(self._thread.submit(_after, before, action, *args))

    def wait(self) -> None:
        """Wait for all that is queued, and raise the first error."""
        while self._pending:
            self._pending.popleft().result()


def _after(before: Future[object] | None, action: Callable[..., object], *args: Any) -> None:
    if before is not None:
        before.result()
    action(*args)
