"""Runs the parts in turn, stores the verdict and prints the table."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from capsjax._device_check._nvcc import build_cuda, compilers
from capsjax._device_check._process import PartError, in_own_process
from capsjax._kernels import Verdict, verdict_folder, write_verdict

_DESCRIPTION = (
    "Check and time this machine's device. On an NVIDIA card, build the GPU kernel, and have later "
    "runs use it if it is right and faster."
)
_TOLERANCE = 2e-3
_ACCURACY_GAP = 0.03  # Rounding alone moves a short run by a point or so.
_FIRST_SECONDS, _PART_SECONDS = 120, 300


@dataclasses.dataclass
class _Check:
    """This process leaves the device alone, so that each part has all of its memory."""

    is_tiny: bool
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    rows: list[tuple[str, str, bool]] = dataclasses.field(default_factory=list)

    def call(self, name: str, *args: Any, seconds: float = _PART_SECONDS) -> Any:
        function = f"capsjax._device_check._parts:{name}"
        return in_own_process(function, *args, seconds=seconds, **self.environment)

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

    def error(self, name: str, *args: Any, **limit: float) -> tuple[str, bool]:
        error = self.call(name, *args, **limit)
        return f"{error:.1e}", error < _TOLERANCE

    def load(self, about: dict[str, Any]) -> tuple[str, bool]:
        if about["platform"] == "gpu":
            folder = verdict_folder(about)
            architecture = str(about["architecture"]).replace(".", "")
            build_cuda(folder, f"sm_{architecture}", compilers())
            self.environment["CAPSJAX_KERNELS"] = str(folder)
        if self.call("obstacle") is None:
            return "loaded", True
        return "it is missing, or failed its first call", False

    def kernel(self, about: dict[str, Any]) -> Verdict | None:
        """The kernel's parts. There is no verdict on one that could not be tried."""
        if not self.part("The kernel", lambda: self.load(about)):
            return None
        title = "Its values and gradients: the largest error"
        if not self.part(
            title, lambda: self.error("kernel_error", self.is_tiny, seconds=_FIRST_SECONDS)
        ):
            return Verdict(False, False, "the kernel is not shown to match the equations here")
        ratios = []

        def compared(native: float, equations: float) -> str:
            ratios.append(equations / native)
            return f"{1e3 * native:,.1f} ms against {1e3 * equations:,.1f}: {ratios[-1]:.1f}x"

        def time_layer() -> tuple[str, bool]:
            seconds = self.call("layer_times", ["native", "jax"], self.is_tiny)
            return compared(seconds["native"], seconds["jax"]), True

        def train() -> tuple[str, bool]:
            ours, theirs = (self.call("training", x, self.is_tiny) for x in ("native", "jax"))
            learnt = f"accuracy {ours['accuracy']:.1%} against {theirs['accuracy']:.1%}"
            is_alike = ours["accuracy"] > theirs["accuracy"] - _ACCURACY_GAP
            return f"{compared(ours['seconds'], theirs['seconds'])}; {learnt}", is_alike

        is_timed = self.part("The EM layer, against the equations", time_layer)
        if not self.part("A short training run, against the equations", train) or not is_timed:
            return Verdict(
                False, False, "the kernel is not shown to train as the equations do here"
            )
        is_faster = min(ratios) > 1
        speed = " and faster" if is_faster else ", but no faster"
        return Verdict(True, is_faster, f"the kernel is right{speed} here")

    def equations(self) -> tuple[str, bool]:
        return f"{1e3 * self.call('layer_times', ['jax'], self.is_tiny)['jax']:,.1f} ms", True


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
        about = check.call("machine")
    except PartError as error:
        raise OSError(f"JAX could not start on this machine: {error}.") from None
    has_kernel = about["platform"] == "cpu" or "cuda" in about["back end"].lower()
    verdict = check.kernel(about) if has_kernel else None
    is_card = about["platform"] == "gpu"
    if verdict is not None and not (check.is_tiny and is_card):
        write_verdict(about, verdict)
    if verdict is None or not verdict.passed:
        check.part("The EM layer by the equations", check.equations)
    if about["platform"] != "cpu":
        check.part(
            "Every rule against the CPU: the largest error", lambda: check.error("rules_error")
        )

    print("; ".join(f"{name}: {x}" for name, x in about.items() if x), end="\n\n")
    print("| Check | Found | Passed |\n|---|---|---|")
    for title, found, has_passed in check.rows:
        print(f"| {title} | {found} | {'yes' if has_passed else '**NO**'} |")
    if verdict is not None:
        print(f"\nVerdict: {verdict.reason}.")
    if is_card and not check.is_tiny:
        is_used = verdict is not None and verdict.passed and verdict.is_faster
        print(f"From now on, this card routes with {'the kernel' if is_used else 'the equations'}.")
    return int(not all(has_passed for *_, has_passed in check.rows))
