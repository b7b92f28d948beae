"""Rewrite the tables and pictures of the manual from the result files."""

import importlib
import re
import shutil
from pathlib import Path

import tyro
from matplotlib.figure import Figure

from experiments.studies import fgsm, iterations
from experiments.studies._lab import RESULTS
from experiments.studies._tables import processor, read

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ("results.md", "studies.md")
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_tables(page: str, results: Path) -> str:
    """Fill each `<!-- table: STUDY -->` of a page, up to its `<!-- end -->`."""

    def fill(match: re.Match[str]) -> str:
        study = importlib.import_module(f"experiments.studies.{match[2]}")
        found = read(results / match[2])
        text = study.render(found)
        processors = {*map(processor, found.values())}
        if "Core minutes" in text and len(processors) == 1:
            text += f"\nThe processor: {processors.pop()}.\n"
        return f"{match[1]}\n{text}\n{match[3]}"

    return _TABLE.sub(fill, page)


def main(results: Path = RESULTS / "cpu", docs: Path = DOCS) -> None:
    """Rewrite the tables and the pictures. The sentences around them are yours to check.

    Args:
        results: The folder of one budget's results.
        docs: The folder of the manual.
    """
    for page in (docs / name for name in PAGES):
        page.write_text(with_tables(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    for name, plot in (("iterations", iterations.plot), ("fgsm", fgsm.plot)):
        figure = Figure((6, 3.2), layout="constrained")
        plot(read(results / name), axes := figure.subplots())
        axes.grid(alpha=0.3)
        figure.savefig(docs / f"{name}.png", dpi=110)
    shutil.copy(results / "multimnist" / "reconstructions.png", docs / "multimnist.png")


if __name__ == "__main__":
    tyro.cli(main)
