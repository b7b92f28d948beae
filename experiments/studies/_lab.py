"""What the studies share: their flags, their run folders and their result files."""

import dataclasses
import functools
import hashlib
import json
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import jax
import tyro

from capsjax import data, training
from experiments.bench.probes import hardware
from experiments.studies._tables import Result, Results, read

RESULTS = Path(__file__).parents[1] / "results"

_QUICK_DATA = {"mnist": "sample", "fashion_mnist": "sample"} | {
    name: f"{name}:sample" for name in ("multimnist", "affine_mnist")
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lab:
    """Trains a study's runs, or resumes them, and writes one JSON file for each."""

    budget: Literal["quick", "cpu", "paper"] = "cpu"
    """quick: a few steps on the bundled digits. cpu: for two cores. paper: for an accelerator."""
    only: tuple[str, ...] = ()
    """Do only the runs whose names start with one of these."""
    data_dir: Path | None = None
    """A folder with a subfolder for each set, such as mnist, smallnorb, brain or cells."""
    runs: Path = Path("runs/studies")
    """Where to keep the run folders. Studies share the runs that they have in common."""
    out: Path | None = None
    """Where to write BUDGET/STUDY/NAME.json; by default experiments/results, or RUNS if quick."""

    def wants(self, name: str) -> bool:
        """Whether `only` asks for this run."""
        return name.startswith(self.only or "")

    def chosen(self, names: Iterable[str]) -> list[str]:
        """The names that `only` asks for."""
        names = list(names)
        for start in self.only:
            if not any(name.startswith(start) for name in names):
                raise ValueError(f"No run starts with {start!r}. There are: {', '.join(names)}.")
        return list(filter(self.wants, names))

    def with_seeds(
        self, models: Iterable[str], also: Iterable[str] = ()
    ) -> list[tuple[str, str, int]]:
        """The name, model and seed of each chosen run; `also` lists the study's other names."""
        seeds = range(1 if self.budget == "quick" else 3)
        runs = {f"{model}-seed{seed}": (model, seed) for model in models for seed in seeds}
        return [(name, *runs[name]) for name in self.chosen([*runs, *also]) if name in runs]

    def load(self, name: str) -> data.Dataset:
        """A named data set, as `train` reads it with seed 0."""
        return _load(*self._source(name))

    def data_folder(self, name: str) -> Path:
        """The folder of a set that capsjax cannot download."""
        if self.data_dir is None:
            raise ValueError(f"This study needs --data-dir, with the subfolder {name}.")
        return self.data_dir / name

    def load_folder(self, name: str, **options: Any) -> data.Dataset:
        """Such a set; if quick, a few digits in its place."""
        if self.budget != "quick":
            return data.load(self.data_folder(name), holdout="random", **options)
        digits = _load("sample", None).train
        return data.load((digits.images(range(100)), digits.labels[:100]), **options)

    def train(
        self,
        name: str,
        dataset: data.Dataset | None = None,
        callbacks: Iterable[Any] = (),
        **settings: Any,
    ) -> tuple[training.Run, Result]:
        """Train on a named set, or on `dataset`; return the run and what every result says."""
        name, data_dir = self._source(name) if dataset is None else (name, None)
        settings = {"seed": 0} | settings
        folder = self.run_folder(name, settings)
        record = folder.with_suffix(".json")
        known = json.loads(record.read_text()) if record.exists() else {}
        if (folder / "result.json").exists() and known:
            run = training.load_run(folder, model=settings.get("model"))
        else:
            known = {"seconds": 0, "cpu_seconds": 0} | known | origin()
            wall = time.perf_counter() - known["seconds"]
            cpu = time.process_time() - known["cpu_seconds"]

            def keep_time(*_: object) -> None:
                known["seconds"] = round(time.perf_counter() - wall)
                known["cpu_seconds"] = round(time.process_time() - cpu)
                record.write_text(json.dumps(known))

            # At every row of metrics, so that a killed run's time counts when it is resumed.
            run = training.train(
                dataset or name,
                folder,
                data_dir=data_dir,
                callbacks=[keep_time, *callbacks],
                **settings,
            )
            keep_time()
        about = {
            "data": name,
            "settings": dataclasses.asdict(run.settings),
            "seed": run.settings.seed,
        }
        return run, dict(run.result or {}) | about | known

    def run_folder(self, name: str, settings: dict[str, Any]) -> Path:
        """Where the run of some settings on a set is kept."""
        text = json.dumps([name, settings], sort_keys=True, default=lambda model: model.__name__)
        key = hashlib.sha256(text.encode()).hexdigest()
        return self.runs / f"{settings.get('preset') or 'model'}-{key[:10]}"

    def folder(self, study: str) -> Path:
        """Where a study's results go."""
        root = self.out or (self.runs if self.budget == "quick" else RESULTS)
        (folder := root / self.budget / study).mkdir(parents=True, exist_ok=True)
        return folder

    def save(self, study: str, name: str, result: Result) -> None:
        """Write one run's result."""
        (self.folder(study) / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")

    def _source(self, name: str) -> tuple[str, Path | None]:
        if self.budget == "quick":
            name = _QUICK_DATA.get(name, name)
        if self.data_dir is None or name.endswith("sample"):
            return name, None
        subfolder = {"multimnist": "mnist", "affine_mnist": "mnist"}.get(name, name)
        return name, self.data_dir / subfolder.partition(":")[0]


@functools.lru_cache(1)
def _load(name: str, folder: Path | None) -> data.Dataset:
    return data.load(name, data_dir=folder)


def origin() -> Result:
    """The commit, hardware and JAX version that a measurement is made with."""

    def git(*words: str) -> str:
        output = subprocess.check_output(
            ["git", *words], cwd=RESULTS.parent, stderr=subprocess.DEVNULL, text=True
        )
        return output.strip()

    try:
        # Only the code counts as a change: a study rewrites its own results as it goes.
        changes = git("diff", "--name-only", "HEAD", "--", "../src", "studies")
        commit = git("rev-parse", "HEAD") + ("-dirty" if changes else "")
    except (OSError, subprocess.CalledProcessError):
        commit = "unknown"
    return {"commit": commit, "hardware": hardware(), "jax": jax.__version__}


def command(
    study: str, main: Callable[[Lab], None], render: Callable[[Results], str], about: str | None
) -> None:
    """Run a study with the flags of the command line, and print the table of all its results."""
    lab = tyro.cli(Lab, description=about)
    try:
        main(lab)
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        raise SystemExit(f"error: {error}") from None
    print(render(read(lab.folder(study))))
