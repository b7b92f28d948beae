"""A look inside a trained network."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from capsjax import data, nn
from capsjax._analysis import _plots as plots
from capsjax._analysis._sizes import Layer, sizes_of, training_bytes
from capsjax._analysis._splits import split_for
from capsjax._runs import Run, RunLike, as_run, local_path
from capsjax._tasks import Segmentation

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
    route to which class, and `masks.png` what a segmentation network finds. The layers of a model
    of your own are found by calling it.

    Args:
        run: A run, or its folder.
        images: As in `predict`; by default test images of the run's own data.
        out: The folder for the pictures; by default `inspect` in the run folder.
        data_dir: A folder with a named set's files; by default the one used in training.
    """
    run = as_run(run)
    model, (chosen, labels) = run.model, _choose(run, images, data_dir)
    pixels = data._crops(jnp.asarray(chosen), run.preprocessing)[0]
    output, calls = _traced(model, data._network_input(pixels, run.preprocessing))
    entropies = {x.name: _entropy(x) for x in calls if x.couplings is not None}
    sizes = sizes_of(model, run.preprocessing.input_shape)
    layers = [dataclasses.replace(x, entropy=entropies.get(x.name)) for x in sizes]

    folder = run._outputs / "inspect" if out is None else local_path(out)
    activations = np.asarray(run._task.activations(output))
    if isinstance(run._task, Segmentation):
        masks = ({} if labels is None else {"true": labels}) | {"predicted": activations.argmax(-1)}
        pictures, notes = (
            [plots.plot_masks(np.asarray(pixels), masks, folder / "masks.png")],
            list[str](),
        )
    else:
        ranked = np.argsort(-activations, -1)
        pictures, notes = _draw_decodings(run, pixels, output, ranked, folder)
        if (maps := _regions(calls, activations.shape[-1])) is None:
            notes.append("There is no routing picture: no capsules on a grid route to the classes.")
        else:
            (height, width), grid = pixels.shape[1:3], maps.shape[-2:]
            extent = getattr(model, "_primary_extent", lambda _: None)(grid)
            extent = extent or [-0.5, width - 0.5, height - 0.5, -0.5]
            truths = (
                None if labels is None else [np.flatnonzero(x) if x.ndim else [x] for x in labels]
            )
            how = (ranked, truths, run.class_names, folder / "routing.png")
            pictures.append(plots.plot_routing(pixels, maps, extent, *how))
    return Inspection(
        layers=layers,
        training_bytes=training_bytes(layers, run.settings.batch_size // run.settings.accumulate),
        pictures=pictures,
        notes=notes,
    )


def _choose(run: Run, images: Any, data_dir: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The first of the given images; or a held-out image of each class, and their labels."""
    if images is not None:
        inputs = data._read_inputs(images, run.preprocessing)
        return inputs.reader()(np.arange(min(len(inputs.paths), _EXAMPLES))), None
    has_test = run._data["options"].get("test_share") != 0
    split = split_for(run, None, "test" if has_test else "validation", data_dir)
    rows = np.arange(min(len(split), 6))
    if split.labels.ndim < 3:
        rows = np.sort(np.unique(split.labels, axis=0, return_index=True)[1])[:_EXAMPLES]
    return split.images(rows), split.labels[rows]


def _draw_decodings(
    run: Run, pixels: Any, classes: Any, ranked: np.ndarray, folder: Path
) -> tuple[list[Path], list[str]]:
    decoder = getattr(run.model, "decoder", None)
    if not isinstance(decoder, nn.Decoder) or not isinstance(classes, nn.Capsules):
        note = (
            "Reconstructions and pose sweeps need a decoder: train with --reconstruction-weight "
            "0.0005."
        )
        return [], [note] * (run.settings.routing is not None and isinstance(classes, nn.Capsules))
    shown, names = ranked[:, : max(run._data["labels_per_image"] or 1, 1)], run.class_names
    drawn = jax.jit(nn.Decoder.each)(decoder, classes, shown)
    sweeps = _sweeps(decoder, classes, best := int(ranked[0, 0]))
    return [
        plots.plot_reconstructions(pixels, drawn, shown, names, folder / "reconstructions.png"),
        plots.plot_sweeps(sweeps, _NUDGES, names[best], folder / "pose_sweeps.png"),
    ], []


class _Call(NamedTuple):
    name: str
    layer: Any
    output: Any
    children: Any
    couplings: Any


def _traced(model: Any, inputs: Any) -> tuple[Any, list[_Call]]:
    output, calls = jax.device_get(jax.jit(nn._trace)(model, inputs))
    layers = dict(nn._layers_of(model))
    return output, [_Call(name, layers[name], *x) for each in calls for name, x in each.items()]


def coupling_entropies(model: Any, inputs: Any) -> list[float]:
    """The entropy of each routed layer, as `Inspection` describes it, from the lowest up."""
    return [_entropy(x) for x in _traced(model, inputs)[1] if x.couplings is not None]


def _per_child(call: _Call, values: np.ndarray) -> np.ndarray:
    """Sum `[n, *out, *window, B, x]` over the windows that hold each child: `[n, *grid, B, x]`."""
    *lead, types = call.children.activations.shape
    batch, grid = lead[: -call.layer.grid_rank], lead[-call.layer.grid_rank :]
    cells, count = call.layer._geometry.over(grid).cells().ravel(), math.prod(batch)
    sums = np.zeros((math.prod(grid) + 1, count, types, values.shape[-1]))
    np.add.at(sums, cells, values.reshape(count, len(cells), types, -1).swapaxes(0, 1))
    return sums[:-1].swapaxes(0, 1).reshape(*lead, types, -1)


def _entropy(call: _Call) -> float:
    couplings = call.couplings
    each = -(couplings * np.log(np.maximum(couplings, 1e-30))).sum(-1)
    sums = np.stack(
        [each, np.ones_like(each) if call.layer._geometry.competes else couplings.any(-1)], -1
    )
    sums = _per_child(call, sums) if call.layer._geometry.competes else sums
    entropy, windows = sums[sums[..., 1] > 0].T
    uniform = np.log(windows * couplings.shape[-1]).sum()
    return float(entropy.sum() / uniform) if uniform else 1.0


def _regions(calls: Sequence[_Call], classes: int) -> np.ndarray | None:
    """The activation that each lowest cell sends to each class: `[n, classes, rows, columns]`."""
    if not (routed := [x for x in calls if isinstance(x.output, nn.Capsules)]):
        return None
    *lower, top = routed
    if top.couplings is None or top.output.activations.shape[1:] != (classes,):
        return None
    below = (lower[-1].output if lower else top.children).activations
    if below.ndim != 4:
        return None
    if top.couplings[..., 0].size == below.size:
        flow = top.couplings.reshape(*below.shape, -1)
    elif top.couplings[0, ..., 0].size == below.shape[-1]:
        # After max pooling, only the most active capsule of each type has routed.
        is_top = below == below.max((1, 2), keepdims=True)
        flow = top.couplings.reshape(len(below), 1, 1, -1, classes) * is_top[..., None]
    else:
        return None
    for call in reversed(lower):
        is_below = call.output.activations.shape == flow.shape[:-1]
        if call.couplings is None or not is_below or not call.layer._geometry.competes:
            break
        flow = _per_child(call, np.einsum("nyxuvbc,nyxck->nyxuvbk", call.couplings, flow))
        below = call.children.activations
    return np.einsum("nyxbk,nyxb->nkyx", flow, below)


def _sweeps(decoder: nn.Decoder, classes: nn.Capsules, class_id: int) -> np.ndarray:
    """The first image drawn with each pose entry nudged: `[entries, nudges, ...]`."""
    poses, activations = classes.poses[0], classes.activations[0]
    entries = poses[0].size
    # The paper's nudges suit poses shorter than 1; scale them up for longer ones.
    nudges = _NUDGES * max(1.0, float(np.linalg.norm(poses[class_id])))
    changes = np.eye(entries).reshape(entries, 1, 1, *poses.shape[1:]) * nudges.reshape(-1, 1, 1, 1)
    nudged = poses[None, None] + changes
    capsules = nn.Capsules(nudged, jnp.broadcast_to(activations, nudged.shape[:-2]))
    return np.asarray(
        jax.jit(nn.Decoder.__call__)(decoder, capsules, np.full(nudged.shape[:2], class_id))
    )
