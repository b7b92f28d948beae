"""The benchmark's results as Markdown."""

import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """A Markdown table whose later columns are figures."""
    rule = ["---" if k < text_columns else "---:" for k in range(len(header))]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, rule, *rows))


def _megabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e6:,.0f}"


_FIGURES = ("Median, ms", "Spread", "Compile, s", "Temporary, MB", "Peak, MB")


def _figures(result: Mapping[str, Any]) -> list[str]:
    return [
        f"{result['median_seconds'] * 1e3:,.{1 if result['median_seconds'] > 0.01 else 2}f}",
        f"{result['spread']:.0%}",
        f"{result['compile_seconds']:.1f}",
        _megabytes(result["temporary_bytes"]),
        _megabytes(result["device_peak_bytes"] or result["process_peak_bytes"]),
    ]


def _compare(results: Mapping[str, Any], part: str = "compare") -> str:
    rows = []
    for name, work in results[part].items():
        ours = work["contenders"]["capsjax"]["median_seconds"]
        for contender, result in work["contenders"].items():
            seconds = result["median_seconds"]
            title = (
                f"{name} ({work['operations'] / 1e9:.1f} GFLOP)" if contender == "capsjax" else ""
            )
            share = work["operations"] / seconds / results["flops"]
            rows.append(
                [title, contender, f"{seconds / ours:.1f}x", *_figures(result), f"{share:.1%}"]
            )
    return table(["Work", "Contender", "Time", *_FIGURES, "Share of rate"], rows, 2)


def _scaling(results: Mapping[str, Any]) -> str:
    base = next(iter(results["scaling"].values()))
    rows = (
        [
            name,
            *(f"{x[k] / base[k]:.1f}x" for k in ("median_seconds", "temporary_bytes")),
            *_figures(x),
        ]
        for name, x in results["scaling"].items()
    )
    return table(["EM layer, SAME padding", "Time", "Memory", *_FIGURES], rows)


def _rules(results: Mapping[str, Any]) -> str:
    rows = ([f"`{name}`", *_figures(x)] for name, x in results["rules"].items())
    return table(["Rule, in the EM layer's place", *_FIGURES], rows)


def _sweep(results: Mapping[str, Any]) -> str:
    rows = ([name, *_figures(x)] for name, x in results["sweep"].items())
    return table(["Chunk budget of the JAX equations", *_FIGURES], rows)


def _presets(results: Mapping[str, Any]) -> str:
    rows = (
        [
            f"`{name}`" + (", batch 64" if name == "matrix" else ""),
            f"{x['compile_seconds']:.1f}",
            f"{x['cached_compile_seconds']:.1f}",
            f"{x['jax_compile_seconds']:.1f}" if "jax_compile_seconds" in x else "-",
            _megabytes(x["process_peak_bytes"]),
        ]
        for name, x in results["presets"].items()
    )
    header = ["Compile the step, s", "With the cache, s", "JAX equations, s", "Whole process, MB"]
    return table(["Preset", *header], rows)


def _loop(results: Mapping[str, Any]) -> str:
    x = results["loop"]
    rates = (x["loop_rate"], x["gradient_rate"])
    row = [
        f"48x48, from {x['images']}",
        *(f"{y:,.1f}" for y in rates),
        f"{rates[0] / rates[1]:.2f}",
    ]
    return table(["`matrix-small`", "Whole loop, images/s", "Bare gradient", "Share"], [row])


def _demo(results: Mapping[str, Any]) -> str:
    row = [
        "The demo",
        f"{results['demo']['seconds']:.0f}",
        f"{results['demo']['test_accuracy']:.2%}",
    ]
    return table(["`capsjax train`", "Command to result, s", "Test accuracy"], [row])


def _best_plain(contenders: Mapping[str, Any]) -> Mapping[str, float]:
    plain = (x for name, x in contenders.items() if name not in ("capsjax", "doubling"))
    return min(plain, key=lambda x: x["median_seconds"])


def _speedup(contenders: Mapping[str, Any]) -> float:
    return _best_plain(contenders)["median_seconds"] / contenders["capsjax"]["median_seconds"]


def _shape_row(name: str, contenders: Mapping[str, Any]) -> list[str]:
    ours = contenders["capsjax"]
    plain = _best_plain(contenders)
    doublings = "-"
    if "doubling" in contenders:
        doublings = f"{ours['median_seconds'] / contenders['doubling']['median_seconds']:.1f}"
    times = (f"{x['median_seconds'] * 1e3:,.1f}" for x in (ours, plain))
    memory = (f"{x['temporary_bytes'] / 1e6:,.1f}" for x in (ours, plain))
    return [name, *times, f"{_speedup(contenders):.1f}x", doublings, *memory]


def _shapes(results: Mapping[str, Any], part: str, shown: int | None = None) -> str:
    """With `shown`, only so many of the slowest shapes have a row."""
    shapes = results[part]
    names = list(shapes)
    if shown:
        names = sorted(names, key=lambda name: _speedup(shapes[name]))[:shown]
    mean = statistics.geometric_mean(map(_speedup, shapes.values()))
    rows = [_shape_row(name, shapes[name]) for name in names]
    rows.append([f"Geometric mean of all {len(shapes)}", "", "", f"{mean:.1f}x", "", "", ""])
    sweep = "a sweep that was not tuned on" if part == "unseen" else "a random sweep"
    title = f"The slowest {shown} of {sweep}" if shown else "Batch, children, parents"
    header = ["capsjax, ms", "Plain JAX, ms", "Faster by", "Doublings", "capsjax, MB", "Plain, MB"]
    return table([title, *header], rows)


def render(results: Mapping[str, Any]) -> str:
    """Every table that has been measured, under a line about the machine."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    heading = (
        f"Measured on {results['date']} on {results['hardware']}, which multiplies float32 "
        f"matrices at {results['flops'] / 1e9:,.0f} GFLOP/s; {versions}; "
        f"native kernel: {results['kernel'] or 'none'}.\n"
    )
    parts = {
        "shapes": functools.partial(_shapes, part="shapes"),
        "beyond": functools.partial(_shapes, part="beyond"),
        "random": functools.partial(_shapes, part="random", shown=3),
        "unseen": functools.partial(_shapes, part="unseen", shown=3),
        "compare": _compare,
        "segmentation": functools.partial(_compare, part="segmentation"),
        "rules": _rules,
        "scaling": _scaling,
        "presets": _presets,
        "loop": _loop,
        "demo": _demo,
        "sweep": _sweep,
    }
    return "\n".join([heading, *(make(results) for part, make in parts.items() if part in results)])
