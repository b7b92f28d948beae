"""Runs the parts in turn, stores the verdict and prints the table."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from capsjax._device_check._nvcc import build_cuda, compilers
from capsjax._device_check._process import PartError, for_table, in_own_process
from capsjax._kernels import KINDS, Verdict, verdict_folder, write_verdict

_DESCRIPTION = (
    "Check and time this machine's device. On an NVIDIA card, build the GPU kernel, and have later "
    "runs use it if it is right and faster."
)
_TOLERANCE = 2e-3
_ACCURACY_GAP = 0.03  # Rounding alone moves a short run by a point or so.
_PART_SECONDS = 300


@dataclasses.dataclass
class _Check:
    """This process leaves the device alone, so that each part has all of its memory."""

    is_tiny: bool
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    rows: list[tuple[str, str, bool]] = dataclasses.field(default_factory=list)

    def call(self, name: str, *args: Any) -> Any:
        function = f"capsjax._device_check.{name}"
        return in_own_process(function, *args, seconds=_PART_SECONDS, **self.environment)

    def part(self, title: str, measure: Callable[[], tuple[str, bool]]) -> bool:
        """Add a row to the table, and return whether it passed."""
        print(f"{title} ...", file=sys.stderr, flush=True)
        try:
            found, has_passed = measure()
        except PartError as error:
            found = str(error)
            has_passed = False
        self.rows.append((title, found, has_passed))
        return has_passed

    def error(self, name: str, *args: Any) -> tuple[str, bool]:
        error = self.call(name, *args)
        return f"{error:.1e}", error < _TOLERANCE

    def load(self, about: dict[str, Any]) -> tuple[str, bool]:
        if " and " in about["architecture"]:
            return "the cards differ; choose one kind with CUDA_VISIBLE_DEVICES", False
        if about["platform"] == "gpu":
            folder = verdict_folder(about)
            build_cuda(folder, f"sm_{about['architecture'].replace('.', '')}", compilers())
            self.environment["CAPSJAX_KERNELS"] = str(folder)
        obstacle = self.call("_parts:obstacle")
        return for_table(obstacle or "loaded"), obstacle is None

    def kernel(self, about: dict[str, Any]) -> Verdict | None:
        """The kernel's parts. There is no verdict on one that could not be tried."""
        if not self.part("The kernel", lambda: self.load(about)):
            return None
        title = "Its values and gradients: the largest error"
        if not self.part(title, lambda: self.error("_parts:kernel_error", self.is_tiny)):
            return Verdict(False, "the kernel is not shown to match the equations here")
        if not self.part("A short training run, against the equations", self.train):
            return Verdict(False, "the kernel is not shown to train as the equations do here")
        won = self.time_each_kind(with_kernel=True)
        count = f"{len(won)} of {len(self.kinds)} kinds of work"
        return Verdict(True, f"the kernel is right here, and faster in {count}", won)

    def train(self) -> tuple[str, bool]:
        ours, theirs = (self.call("_parts:training", x, self.is_tiny) for x in ("native", "jax"))
        found = (
            f"{_shown(ours['seconds'])} a step against {_shown(theirs['seconds'])}; accuracy "
            f"{ours['accuracy']:.1%} against {theirs['accuracy']:.1%}"
        )
        return found, ours["accuracy"] > theirs["accuracy"] - _ACCURACY_GAP

    @property
    def kinds(self) -> Sequence[str]:
        return KINDS[-1:] if self.is_tiny else KINDS

    def time_each_kind(self, *, with_kernel: bool) -> dict[str, int]:
        """Return the best launch shape of each kind in which the kernel beats the equations."""
        won = {}

        def time(kind: str) -> tuple[str, bool]:
            seconds = self.call("_timing:times", kind, with_kernel, self.is_tiny)
            equations, plain = seconds.pop("equations"), seconds.pop("plain")
            others = f"equations {_shown(equations)}, plain JAX {_shown(plain)}"
            if not seconds:
                return others, True
            shape = min(seconds, key=seconds.get)
            if seconds[shape] < equations:
                won[kind] = int(shape)
            launch = f" (launch shape {shape})" if len(seconds) > 1 else ""
            return f"kernel {_shown(seconds[shape])}{launch}, {others}", True

        for kind in self.kinds:
            self.part(f"Time: {kind}", functools.partial(time, kind))
        return won


def _shown(seconds: float) -> str:
    return f"{1e3 * seconds:,.2f} ms"


def check_device(args: Sequence[str]) -> int:
    """Return 0 if every part has passed."""
    parser = argparse.ArgumentParser("capsjax check-device", description=_DESCRIPTION)
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="only try the command, in miniature; store no verdict on a card",
    )
    check = _Check(parser.parse_args(args).tiny)
    try:
        about = check.call("_parts:machine")
    except PartError as error:
        raise OSError(f"JAX could not start on this machine: {error}.") from None
    has_kernel = about["platform"] == "cpu" or "cuda" in about["back end"].lower()
    verdict = check.kernel(about) if has_kernel else None
    is_card = about["platform"] == "gpu"
    if verdict is not None and not (check.is_tiny and is_card):
        write_verdict(about, verdict)
    if verdict is None or not verdict.passed:
        check.time_each_kind(with_kernel=False)
    if about["platform"] != "cpu":
        check.part(
            "Every rule against the CPU: the largest error",
            lambda: check.error("_parts:rules_error"),
        )

    print("; ".join(f"{name}: {x}" for name, x in about.items() if x), end="\n\n")
    print("| Check | Found | Passed |\n|---|---|---|")
    for title, found, has_passed in check.rows:
        print(f"| {title} | {found} | {'yes' if has_passed else '**NO**'} |")
    if verdict is not None:
        print(f"\nVerdict: {verdict.reason}.")
    if is_card and not check.is_tiny:
        won = "; ".join(verdict.launch_shapes if verdict else ())
        print(f"From now on, this card uses the kernel for: {won or 'nothing'}.")
    return int(not all(has_passed for *_, has_passed in check.rows))
