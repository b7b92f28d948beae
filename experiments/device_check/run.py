"""Check and time capsjax on the device that JAX finds. It writes JSON and a table as it goes."""

import argparse
import dataclasses
import datetime
import importlib
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from experiments.bench import tables
from experiments.bench.processes import in_new_process, take_turns
from experiments.bench.run import RULES, compare, describe_machine
from experiments.bench.workloads import OURS, Work

# No part starts after this, so that the whole takes under eight minutes.
_LAST_START_SECONDS = 390
_TOLERANCE = 2e-3
_LEAST_ACCURACY = 0.97
_TINY_DEMO = {"channels": 4, "types": (2, 2, 2), "image_size": 17, "batch_size": 50, "steps": 4}
_CONTENDERS = (*OURS, "plain JAX", "torch.compile")
_PRESETS = (Work("matrix-small", 32), Work("capsnet", 128), Work("matrix", 8))


def _call(name: str, *args: Any) -> Any:
    return getattr(importlib.import_module("experiments.device_check.checks"), name)(*args)


def _check(name: str, *args: Any) -> Any:
    return in_new_process(_call, name, *args)  # This process must leave the device alone.


def _checks(tiny: bool) -> dict[str, Any]:
    """Each check's figure, and whether it passed."""
    settings = _TINY_DEMO | {"log_every": 1} if tiny else {"steps": 1500}
    workers = min(os.cpu_count() or 1, 10)
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(workers) as pool:

        def stop_and_resume() -> tuple[Any, Any]:
            out = Path(root, "resumed")
            stopped = _check("train", out, settings, settings["steps"] // 2 + 1)
            return stopped, _check("train", out, settings)

        runs = [
            pool.submit(stop_and_resume),
            pool.submit(_check, "train", Path(root, "whole"), settings),
            pool.submit(_check, "train", Path(root, "rough"), settings | {"dtype": "bfloat16"}),
        ]
        errors = dict(zip(RULES, pool.map(lambda x: _check("rule_error", x), RULES), strict=True))
        (stopped, resumed), whole, rough = (run.result() for run in runs)
    results = {
        f"`nn.{rule}`: error of values and gradients": (f"{x:.1e}", x < _TOLERANCE)
        for rule, x in errors.items()
    }
    for dtype, run in (("float32", whole), ("bfloat16", rough)):
        accuracy = run["test_accuracy"]
        passes = tiny or accuracy > _LEAST_ACCURACY
        results[f"The demo in {dtype}: test accuracy"] = (f"{accuracy:.2%}", passes)
    gap = max(abs(x - y) for x, y in zip(whole["losses"], resumed["losses"], strict=True))
    was_stopped = "test_accuracy" not in stopped
    results["Stopped and resumed: largest change of a loss"] = (f"{gap:g}", was_stopped and not gap)
    return results


def _parts(platform: str, tiny: bool) -> list[tuple[str, Callable[[], dict[str, Any]]]]:
    layer = Work("layer", 2, grid=(3, 3)) if tiny else Work("layer", 32)
    rounds = 2 if tiny else 15

    def timing(work: Work) -> Callable[[], dict[str, Any]]:
        return lambda: compare({work: _CONTENDERS}, platform, rounds, together=True)

    def sweep() -> dict[str, Any]:
        work = dataclasses.replace(layer, batch=layer.batch * 8)
        works = {
            f"{size} MiB": (OURS[1], dataclasses.replace(work, budget=size << 20))
            for size in ((1, 4) if tiny else (16, 64, 256, 1024))
        }
        return take_turns(works, platform, rounds, same=True, together=True)

    parts = [("compare", timing(layer)), ("checks", lambda: _checks(tiny))]
    presets = [("compare", timing(work)) for work in _PRESETS if not tiny]
    return [*parts, *presets[:1], ("sweep", sweep), *presets[1:]]


def _render(results: dict[str, Any]) -> str:
    rows = ([k, figure, "yes" if ok else "**NO**"] for k, (figure, ok) in results["checks"].items())
    return f"{tables.render(results)}\n{tables.table(['Check', 'Found', 'Passed'], rows)}"


def main() -> int:
    """Run the parts in turn; return 1 if any failed or did not fit in the time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for the results")
    parser.add_argument("--tiny", action="store_true", help="only test this command, in miniature")
    options, start = parser.parse_args(), time.monotonic()
    results = describe_machine() | {"date": datetime.date.today().isoformat(), "checks": {}}
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "device-check.json"
    for number, (name, run) in enumerate(_parts(results["platform"], options.tiny), 1):
        print(f"Part {number}, after {time.monotonic() - start:.0f} s: {name}", file=sys.stderr)
        try:
            if time.monotonic() > start + _LAST_START_SECONDS and not options.tiny:
                raise TimeoutError("no time was left")
            found = run()
            results.setdefault(name, {}).update(found)
        except (Exception, SystemExit) as error:  # The other parts are still worth having.
            traceback.print_exc()
            reason = str(error).partition("\n")[0][:200]
            results["checks"][f"Part {number}: {name}"] = (reason, False)
        results["seconds"] = round(time.monotonic() - start)
        path.write_text(json.dumps(results, indent=1) + "\n")
        path.with_suffix(".md").write_text(_render(results))
    print(f"{_render(results)}\nWrote {path} after {results['seconds']} seconds.")
    return int(not all(ok for _, ok in results["checks"].values()))
