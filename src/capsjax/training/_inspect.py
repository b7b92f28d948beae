"""A look inside a trained network."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from capsjax import nn
from capsjax.data._augment import crops, network_input
from capsjax.models._classifier import Classifier, Stage, receptive_field
from capsjax.routing._windows import Windows
from capsjax.training import _plots as plots
from capsjax.training._evaluate import split_for
from capsjax.training._memory import Layer, layers_of, training_bytes
from capsjax.training._predict import read_inputs
from capsjax.training._run import Run, RunLike, as_run

_EXAMPLES = 10
_NUDGES = np.linspace(-0.25, 0.25, 11)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspection:
    """What `inspect` found.

    Attributes:
        layers: For each layer, its `name`, output `shape` and `parameters`; its `output_bytes`
            and `vote_bytes` per example; and if it routes, the `entropy` of its children's
            couplings as a share of uniform couplings', so that 1 is no routing at all.
        training_bytes: Roughly the memory that a training step needs on one device.
        pictures: The files written.
        notes: Why a picture is missing.
    """

    layers: Sequence[Layer]
    training_bytes: int
    pictures: Sequence[Path]
    notes: Sequence[str]


def inspect(
    run: RunLike,
    images: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Inspection:
    """Size up a network's layers, and draw what it does with up to ten images.

    `reconstructions.png` and `pose_sweeps.png` need a decoder. `routing.png` shows which regions
    route to which class.

    Args:
        run: A run, or its folder.
        images: As in `predict`; by default test images of the run's own data.
        out: The folder for the pictures; by default `inspect` in the run folder.
        data_dir: A folder with a named set's files; by default the one used in training.
    """
    run = as_run(run)
    model, settings = run.model, run.settings
    pixels = crops(jnp.asarray(_choose(run, images, data_dir)), run.preprocessing)[0]
    stages = _run_stages(model, network_input(pixels, run.preprocessing))
    entropies = {x.name: _entropy(model, stages, k) for k, x in enumerate(stages)}
    layers = [dataclasses.replace(x, entropy=entropies.get(x.name)) for x in layers_of(model)]

    folder = run._outputs / "inspect" if out is None else Path(out).expanduser()
    classes = nn.Capsules(*stages[-1].output)
    shown = max(run._data["labels_per_image"] or 1, 1)
    ranked = np.argsort(-np.asarray(classes.activations), -1)
    pictures, notes = [], []
    if model.decoder is not None:
        drawn = model.decoder.each(classes, jnp.asarray(ranked[:, :shown]))
        names = [[run.class_names[k] for k in row[:shown]] for row in ranked]
        sweeps = _sweeps(model.decoder, classes, int(ranked[0, 0]))
        pictures += [
            plots.plot_reconstructions(pixels, drawn, names, folder / "reconstructions.png"),
            plots.plot_sweeps(sweeps, _NUDGES, names[0][0], folder / "pose_sweeps.png"),
        ]
    elif settings.routing is not None:
        notes.append(
            "Reconstructions and pose sweeps need a decoder: "
            "train with --reconstruction-weight 0.0005."
        )
    if (regions := _regions(model, stages)) is not None:
        maps, extent = regions
        path = folder / "routing.png"
        pictures.append(plots.plot_routing(pixels, maps, extent, ranked, run.class_names, path))
    else:
        notes.append("There is no routing picture: this network has no capsules on a grid.")
    examples = (settings.batch_size or 1) // (settings.accumulate or 1)
    return Inspection(
        layers=layers,
        training_bytes=training_bytes(layers, examples),
        pictures=pictures,
        notes=notes,
    )


def _choose(run: Run, images: Any, data_dir: str | os.PathLike[str] | None) -> np.ndarray:
    """The first of the given images, or a test image of each class."""
    if images is not None:
        read, paths = read_inputs(run, images)
        return read(np.arange(min(len(paths), _EXAMPLES)))
    test = split_for(run, None, "test", data_dir)
    return test.images(np.sort(np.unique(test.labels, axis=0, return_index=True)[1])[:_EXAMPLES])


def _run_stages(model: Classifier, inputs: jax.Array) -> list[Stage]:
    outputs = jax.jit(lambda m, x: [{s.name: s[1:]} for s in m._stages(x, True)])(model, inputs)
    return [Stage(name, *values) for stage in outputs for name, values in stage.items()]


def coupling_entropies(model: Classifier, inputs: Any) -> list[float]:
    """The entropy of each routed layer, as `Inspection` describes it, from the lowest up."""
    stages = _run_stages(model, inputs)
    return [x for k in range(len(stages)) if (x := _entropy(model, stages, k)) is not None]


def _per_child(layer: Any, children: nn.Capsules, values: np.ndarray) -> np.ndarray:
    """Sum `[n, *out, *window, B, x]` over the windows that hold each child: `[n, *grid, B, x]`."""
    if not isinstance(layer, nn.ConvCapsules):
        return values
    count, *grid, types = children.activations.shape
    cells = Windows.over(grid, layer.kernel_size, layer.strides, layer.padding).cells().ravel()
    sums = np.zeros((math.prod(grid) + 1, count, types, values.shape[-1]))
    np.add.at(sums, cells, values.reshape(count, len(cells), types, -1).swapaxes(0, 1))
    return sums[:-1].swapaxes(0, 1).reshape(count, *grid, types, -1)


def _entropy(model: Classifier, stages: Sequence[Stage], index: int) -> float | None:
    name, _, couplings = stages[index]
    if couplings is None:
        return None
    terms = np.stack([jax.scipy.special.entr(couplings).sum(-1), np.ones(couplings.shape[:-1])], -1)
    sums = _per_child(getattr(model, name), nn.Capsules(*stages[index - 1].output), terms)
    entropy, windows = sums[sums[..., 1] > 0].T
    return float(entropy.sum() / max(np.log(windows * couplings.shape[-1]).sum(), 1e-12))


def _regions(model: Classifier, stages: Sequence[Stage]) -> tuple[np.ndarray, list[float]] | None:
    """How much of each primary cell's activation reaches each class, and the cells' extent."""
    primary = next((x.output for x in stages if isinstance(x.output, nn.Capsules)), None)
    if primary is None or primary.activations.ndim != 4:
        return None
    below = np.asarray(nn.Capsules(*stages[-2].output).activations)
    flow = np.asarray(stages[-1].couplings)
    if flow[..., 0].size == below.size:
        flow = flow.reshape(*below.shape, -1)
    else:  # After max pooling, only the most active capsule of each type has routed.
        flow = flow * (below == below.max((1, 2), keepdims=True))[..., None]
    for upper, lower in zip(stages[-2::-1], stages[-3::-1], strict=False):
        if upper.couplings is not None:
            passed = np.einsum("nyxuvbc,nyxck->nyxuvbk", upper.couplings, flow)
            flow = _per_child(getattr(model, upper.name), nn.Capsules(*lower.output), passed)
    maps = np.einsum("nyxbk,nyxb->nkyx", flow, primary.activations)

    size, step = receptive_field(model._stack[:2])  # The convolution and the primary capsules.
    low = (size - step - 1) / 2
    return maps, [low, low + step * maps.shape[-1], low + step * maps.shape[-2], low]


def _sweeps(decoder: nn.Decoder, classes: nn.Capsules, class_id: int) -> np.ndarray:
    """The first image drawn with each pose entry nudged: `[entries, nudges, ...]`."""
    poses, activations = classes.poses[0], classes.activations[0]
    entries = poses[0].size
    # The paper's nudges suit poses shorter than 1; scale them up for longer ones.
    nudges = _NUDGES * max(1.0, float(jnp.linalg.norm(poses[class_id])))
    changes = np.eye(entries).reshape(entries, 1, 1, *poses.shape[1:]) * nudges.reshape(-1, 1, 1, 1)
    nudged = poses[None, None] + changes
    capsules = nn.Capsules(nudged, jnp.broadcast_to(activations, nudged.shape[:-2]))
    return np.asarray(decoder(capsules, jnp.full(nudged.shape[:2], class_id)))
