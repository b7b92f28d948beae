"""How well a network's confidence tells whole digits from ones whose parts are shuffled."""

import numpy as np

from capsjax import training
from capsjax.data._preprocessing import fitted
from experiments.bench.tables import table
from experiments.studies import _measures as measures
from experiments.studies import viewpoint
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import cnn_like, stack
from experiments.studies._tables import Result, Results, by_model, spread

_TRAINED = {f"trained-{name}": name for name in viewpoint.MODELS}
# Briefly trained, but in one network and with a control that does not route.
_SHORT = ("em", "dynamic", "uniform", "cnn")
_CUTS = (2, 4)
# MNIST's digits fill a box of 20 pixels. Ink outside it would give a shuffled image away.
_BOX = slice(4, 24)
_CANVAS_BORDER = 6  # Centres a digit on the 40x40 canvas of `affine_mnist`.


def shuffled(images: np.ndarray, cuts: int, random: np.random.Generator) -> np.ndarray:
    """Cut each digit's box into `cuts` by `cuts` tiles, and move every tile to another place."""
    count = len(images)
    side = (_BOX.stop - _BOX.start) // cuts
    tiles = images[:, _BOX, _BOX].reshape(count, cuts, side, cuts, side).swapaxes(2, 3)
    places = np.arange(cuts**2)
    order = np.tile(places, (count, 1))
    while (stays := (order == places).any(-1)).any():
        order[stays] = random.permuted(order[stays], axis=-1)
    moved = tiles.reshape(count, -1, side, side)[np.arange(count)[:, None], order]
    result = images.copy()
    result[:, _BOX, _BOX] = (
        moved.reshape(tiles.shape).swapaxes(2, 3).reshape(count, cuts * side, cuts * side, 1)
    )
    return result


def auroc(whole: np.ndarray, broken: np.ndarray) -> float:
    """The chance that a whole image gets more confidence than a shuffled one; a tie counts half."""
    below = sum(np.searchsorted(np.sort(broken), whole, side) for side in ("left", "right"))
    return float(below.mean() / 2 / len(broken))


def _separation(run: training.Run, images: np.ndarray, border: int = 0) -> Result:
    def confidences(images: np.ndarray) -> dict[str, np.ndarray]:
        images = np.pad(images, [(0, 0), (border, border), (border, border), (0, 0)])
        images = fitted(images, run.preprocessing)
        poses, activations = measures.in_batches(measures.classify, run.model, images)
        found = {"activation": activations.max(-1)}
        if run.settings.routing is None:  # A softmax hides how weak the evidence is; logits do not.
            found["logit"] = poses.max((1, 2, 3))
        return found

    whole = confidences(images)
    random = np.random.default_rng(0)
    return {"shuffled_examples": len(images)} | {
        f"auroc_{kind}_{cuts}": auroc(whole[kind], broken)
        for cuts in _CUTS
        for kind, broken in confidences(shuffled(images, cuts, random)).items()
    }


def main(lab: Lab) -> None:
    """Measure the viewpoint study's networks; then the rules study's, beside a CNN."""
    images, _ = measures.first_examples(lab, lab.load("mnist").test)
    short = lab.with_seeds(_SHORT, also=_TRAINED)
    for name in filter(lab.wants, _TRAINED):
        run, result = viewpoint.train(lab, _TRAINED[name])
        lab.save("parts", name, result | _separation(run, images, _CANVAS_BORDER))
    for name, model, seed in short:
        recipe = stack(lab.budget, "em" if model == "cnn" else model)
        run, result = lab.train("mnist", **recipe, seed=seed)
        if model == "cnn":
            run, result = lab.train("mnist", **cnn_like(run.settings))
        lab.save("parts", name, result | _separation(run, images))


def render(results: Results) -> str:
    """The area under the ROC curve, for each network and measure of confidence."""
    groups = {
        viewpoint.label(model, x): [x]
        for name, model in _TRAINED.items()
        if (x := results.get(name))
    }
    for model, runs in by_model(results, _SHORT).items():
        groups[f"{runs[0]['steps']:,} steps, `{model}`"] = runs
    rows = (
        [
            label,
            f"highest {kind}",
            spread(runs, "validation_accuracy"),
            *(spread(runs, f"auroc_{kind}_{cuts}", 1, 3) for cuts in _CUTS),
        ]
        for label, runs in groups.items()
        for kind in ("activation", "logit")
        if f"auroc_{kind}_{_CUTS[0]}" in runs[0]
    )
    header = ["Network", "Confidence", "Validation, %"]
    return table([*header, *(f"AUROC, {k}x{k} tiles" for k in _CUTS)], rows, 2)


if __name__ == "__main__":
    command("parts", main, render, __doc__)
