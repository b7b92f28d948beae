"""Run `capsjax check-device`, then the parts that need a checkout, each with a time limit."""

import argparse
import dataclasses
import datetime
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from capsjax._device_check import PartError, check_device, in_own_process
from experiments.bench import tables
from experiments.bench.processes import take_turns
from experiments.bench.run import compare, describe_machine
from experiments.bench.workloads import OURS, Work

_SECONDS, _ROUNDS = 300, 15
_LEAST_ACCURACY = 0.97
_TINY_DEMO = {"channels": 4, "types": (2, 2, 2), "image_size": 17, "batch_size": 50, "steps": 4}
_WORKS = (Work("layer", 32), Work("matrix-small", 32), Work("capsnet", 128), Work("matrix", 8))
_TINY_LAYER = Work("layer", 2, grid=(3, 3))


def timing(number: int, rival: str, platform: str, tiny: bool) -> dict[str, Any]:
    """Some work beside one rival, so that a slow compiler costs no other row."""
    work, rounds = (_TINY_LAYER, 2) if tiny else (_WORKS[number], _ROUNDS)
    found = compare({work: (OURS[0], rival)}, platform, rounds, together=True)
    return {"compare": {f"{name}, beside {rival}": x for name, x in found.items()}}


def sweep(platform: str, tiny: bool) -> dict[str, Any]:
    """The equations under several chunk budgets."""
    layer = _TINY_LAYER if tiny else dataclasses.replace(_WORKS[0], batch=256)
    sizes = (1, 4) if tiny else (16, 64, 256, 1024)
    works = {f"{x} MiB": (OURS[1], dataclasses.replace(layer, budget=x << 20)) for x in sizes}
    return {"sweep": take_turns(works, platform, 2 if tiny else _ROUNDS, same=True, together=True)}


def demo(tiny: bool) -> dict[str, Any]:
    """The demo in both precisions, and stopped and resumed."""
    settings = _TINY_DEMO | {"log_every": 1} if tiny else {"steps": 1500}

    def train(out: str, *args: Any) -> Any:
        return in_own_process("experiments.device_check.checks:train", out, *args, seconds=_SECONDS)

    with tempfile.TemporaryDirectory() as root:
        whole = train(f"{root}/a", settings)
        rough = train(f"{root}/b", settings | {"dtype": "bfloat16"})
        stopped = train(f"{root}/c", settings, settings["steps"] // 2 + 1)
        resumed = train(f"{root}/c", settings)
    checks = {}
    for dtype, run in (("float32", whole), ("bfloat16", rough)):
        accuracy = run["test_accuracy"]
        checks[f"The demo in {dtype}: test accuracy"] = (
            f"{accuracy:.2%}",
            tiny or accuracy > _LEAST_ACCURACY,
        )
    gap = max(abs(x - y) for x, y in zip(whole["losses"], resumed["losses"], strict=True))
    was_stopped = "test_accuracy" not in stopped
    checks["Stopped and resumed: largest change of a loss"] = (f"{gap:g}", was_stopped and not gap)
    return {"checks": checks}


def _render(results: dict[str, Any]) -> str:
    rows = ([k, figure, "yes" if ok else "**NO**"] for k, (figure, ok) in results["checks"].items())
    return f"{tables.render(results)}\n{tables.table(['Check', 'Found', 'Passed'], rows)}"


def main() -> int:
    """Run the parts in turn, and write JSON and a table after each; return 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for the results")
    parser.add_argument("--tiny", action="store_true", help="only test this command, in miniature")
    options = parser.parse_args()
    status = check_device(["--tiny"] if options.tiny else [])
    tiny = options.tiny
    results = describe_machine() | {"date": datetime.date.today().isoformat(), "checks": {}}
    platform, path = results["platform"], options.out / "device-check.json"
    rivals = ["plain JAX", "torch.compile"] if importlib.util.find_spec("torch") else ["plain JAX"]
    timings = [
        ("timing", k, x, platform, tiny) for k in range(1 if tiny else len(_WORKS)) for x in rivals
    ]
    options.out.mkdir(parents=True, exist_ok=True)
    for name, *arguments in (*timings, ("sweep", platform, tiny), ("demo", tiny)):
        print(name, *arguments, file=sys.stderr)
        try:
            function = f"{__name__}:{name}"
            found = (
                demo(tiny)
                if name == "demo"
                else in_own_process(function, *arguments, seconds=_SECONDS)
            )
        except PartError as error:
            found = {"checks": {f"{name} {arguments}": (str(error), False)}}
        for key, values in found.items():
            results.setdefault(key, {}).update(values)
        path.write_text(json.dumps(results, indent=1) + "\n")
        path.with_suffix(".md").write_text(_render(results))
    print(f"{_render(results)}\nWrote {path}.")
    return int(status or not all(ok for _, ok in results["checks"].values()))
