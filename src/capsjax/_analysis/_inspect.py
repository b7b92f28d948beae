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
from flax import nnx
from jaxtyping import Array
from PIL import Image

from capsjax import _pictures as plots
from capsjax import nn
from capsjax._analysis._sizes import Layer, calls_of, layer_sizes, training_bytes
from capsjax._analysis._splits import SplitName, examples_for
from capsjax._errors import InputError
from capsjax._files import local_path
from capsjax._runs import Run, RunLike, as_run, home_of, outputs_of, reading_of, spec_of
from capsjax._tasks import Output
from capsjax._turning import angle_between, rotation_between
from capsjax.data import Preprocessing
from capsjax.data._augment import crops
from capsjax.data._inputs import read_inputs
from capsjax.data._source import Source
from capsjax.models._classifier import primary_extent
from capsjax.nn._routed import geometry_of
from capsjax.nn._tracing import layers_of

Pictures = dict[str, Image.Image]  # By their files' names.

_EXAMPLES = 10
_ANGLES = (0, 30, 75, 110, 160, 205, 250, 320)
_ROTATIONS = ((0, 0), (70, 0), (160, 0), (30, 50), (200, 110), (290, 180))  # About z, and then x.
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
    route to which class, and `masks.png` what a segmentation network finds. `turns.png`
    shows the first example at several angles, if the capsules turn with it. The layers of a model
    of your own are found by calling it.

    Args:
        run: A run, or its folder.
        images: As in `predict`; by default test images of the run's own data.
        out: The folder for the pictures; by default `inspect` in the run folder.
        data_dir: A folder with a named set's files; by default the one used in training.
    """
    run = as_run(run)
    model = run.model
    chosen, labels = _choose(run, images, data_dir)
    pixels = crops(jnp.asarray(chosen), run.preprocessing)[0]
    output, calls = _traced(model, pixels, run.preprocessing)
    entropies = {x.name: _entropy(x) for x in calls if x.couplings is not None}
    sizes = layer_sizes(model, run.preprocessing)
    layers = [dataclasses.replace(x, entropy=entropies.get(x.name)) for x in sizes]

    task = spec_of(run).task()
    notes = list[str]()
    activations = np.asarray(task.activations(output))
    is_cloud = run.preprocessing.is_cloud
    shown = plots.cloud_images(chosen) if is_cloud else pixels
    pictures = task.answers(shown, labels, activations)
    if not pictures and not is_cloud:
        ranked = np.argsort(-activations, -1)
        pictures = _decodings(run, pixels, output, ranked, notes)
        pictures |= _routing(run, pixels, calls, ranked, labels, notes)
    if not pictures and run.preprocessing.is_array:
        captions = [f"predicted: {run.class_names[k]}" for k in activations.argmax(-1)]
        pictures["answers.png"] = plots.plot_captioned(
            shown, captions, "Examples and their answers"
        )
    if isinstance(output, nn.Capsules) and output.symmetry and output.activations.ndim == 2:
        draw = _rotations if output.symmetry == "rotations" else _turns
        pictures["turns.png"] = draw(run, np.asarray(pixels[0]))
    folder = home_of([run]) / "inspect" if out is None else local_path(out)
    outputs = outputs_of([run])
    outputs.claim(*(folder / name for name in pictures))
    return Inspection(
        layers=layers,
        training_bytes=training_bytes(layers, run.settings.batch_size // run.settings.accumulate),
        pictures=[outputs.picture(folder / name, x) for name, x in pictures.items()],
        notes=notes,
    )


def _choose(
    run: Run, images: Any, data_dir: str | os.PathLike[str] | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The first of the given images; or some held-out images, and their labels."""
    if images is not None:
        if data_dir is not None:
            raise InputError("data_dir is for the run's own data. Leave it out, or the images.")
        inputs = read_inputs(images, reading_of(spec_of(run)))
        return inputs.loader(np.arange(min(len(inputs.paths), _EXAMPLES))), None
    spec = spec_of(run)
    has_test = spec.data.options.test_share != 0
    name: SplitName = "test" if has_test else "validation"
    split = examples_for(run, Source(None, data_dir), name, {}).split
    rows = spec.task().telling_rows(split.labels)
    return split.images(rows), split.labels[rows]


def _turns(run: Run, image: np.ndarray) -> Image.Image:
    """One image at several angles, with what the capsule of its class makes of each."""
    from scipy.ndimage import rotate

    images = np.stack([rotate(image, x, reshape=False, order=1, mode="nearest") for x in _ANGLES])
    output = _traced(run.model, images, run.preprocessing)[0]
    best = int(output.activations[0].argmax())
    poses = output.poses[:, best]
    has_mirrors = output.symmetry == "turns and mirrors"
    angles = np.asarray(angle_between(poses[0], poses, mirrors=has_mirrors))
    return plots.plot_turns(
        images, _ANGLES, angles, output.activations[:, best], run.class_names[best]
    )


def _rotations(run: Run, cloud: np.ndarray) -> Image.Image:
    """One object at several rotations, with the axes that the capsule of its class gives."""
    from scipy.spatial.transform import Rotation

    rotations = Rotation.from_euler("zx", _ROTATIONS, degrees=True).as_matrix()
    clouds = np.repeat(cloud[None], len(rotations), 0)
    clouds[..., :3] = cloud[:, :3] @ rotations.swapaxes(1, 2)
    output = _traced(run.model, clouds, run.preprocessing)[0]
    best = int(output.activations[0].argmax())
    found = np.asarray(rotation_between(output.poses[0, best], output.poses[:, best]))
    return plots.plot_rotations(clouds, found, output.activations[:, best], run.class_names[best])


def _decodings(
    run: Run, pixels: jax.Array, classes: Output, ranked: np.ndarray, notes: list[str]
) -> Pictures:
    decoder = getattr(run.model, "decoder", None)
    if not isinstance(classes, nn.Capsules):
        return {}
    if not isinstance(decoder, nn.Decoder):
        if run.settings.routing is not None:
            notes.append(
                "Reconstructions and pose sweeps need a decoder: train with "
                "--reconstruction-weight 0.0005."
            )
        return {}
    count = getattr(spec_of(run).targets, "per_image", None) or 1
    shown = ranked[:, :count]
    names = run.class_names
    best = int(ranked[0, 0])
    drawn = jax.jit(nn.Decoder.each)(decoder, classes, shown)
    return {
        "reconstructions.png": plots.plot_reconstructions(pixels, drawn, shown, names),
        "pose_sweeps.png": plots.plot_sweeps(_sweeps(decoder, classes, best), _NUDGES, names[best]),
    }


def _routing(
    run: Run,
    pixels: jax.Array,
    calls: Sequence["_LayerCall"],
    ranked: np.ndarray,
    labels: np.ndarray | None,
    notes: list[str],
) -> Pictures:
    maps = _regions(calls, len(run.class_names))
    if maps is None:
        notes.append("There is no routing picture: no capsules on a grid route to the classes.")
        return {}
    if maps.ndim == 5:  # Each volume's middle slice, under the sum of all its slices.
        pixels = pixels[:, pixels.shape[1] // 2]
        maps = maps.sum(2)
    height, width = pixels.shape[1:3]
    extent = primary_extent(run.model, maps.shape[-2:]) or [-0.5, width - 0.5, height - 0.5, -0.5]
    truths = None if labels is None else [np.flatnonzero(x) if x.ndim else [x] for x in labels]
    return {
        "routing.png": plots.plot_routing(pixels, maps, extent, ranked, truths, run.class_names)
    }


class _LayerCall(NamedTuple):
    name: str
    layer: Any  # Any module, and a `RoutedLayer` if there are couplings.
    output: Any
    children: nn.Capsules
    couplings: np.ndarray


def _traced(
    model: nnx.Module, inputs: Array | np.ndarray, preprocessing: Preprocessing
) -> tuple[Any, list[_LayerCall]]:
    output, calls = jax.device_get(
        jax.jit(calls_of, static_argnums=2)(model, inputs, preprocessing)
    )
    layers = dict(layers_of(model))
    return output, [
        _LayerCall(name, layers[name], *x) for each in calls for name, x in each.items()
    ]


def coupling_entropies(model: nnx.Module, inputs: Array | np.ndarray) -> list[float]:
    """The entropy of each routed layer, as `Inspection` describes it, from the lowest up."""
    as_they_are = Preprocessing(size=inputs.shape[1:-1], channels=inputs.shape[-1])
    return [_entropy(x) for x in _traced(model, inputs, as_they_are)[1] if x.couplings is not None]


def _per_child(call: _LayerCall, values: np.ndarray) -> np.ndarray:
    """Sum `[n, *out, *window, B, x]` over the windows that hold each child: `[n, *grid, B, x]`."""
    *lead, types = call.children.activations.shape
    geometry = geometry_of(call.layer)
    batch, grid = lead[: -geometry.rank], lead[-geometry.rank :]
    cells = geometry.over(grid).cells().ravel()
    count = math.prod(batch)
    sums = np.zeros((math.prod(grid) + 1, count, types, values.shape[-1]))
    np.add.at(sums, cells, values.reshape(count, len(cells), types, -1).swapaxes(0, 1))
    return sums[:-1].swapaxes(0, 1).reshape(*lead, types, -1)


def _entropy(call: _LayerCall) -> float:
    couplings = call.couplings
    each = -(couplings * np.log(np.maximum(couplings, 1e-30))).sum(-1)
    if geometry_of(call.layer).competes:
        sums = _per_child(call, np.stack([each, np.ones_like(each)], -1))
    else:
        sums = np.stack([each, couplings.any(-1)], -1)
    entropy, windows = sums[sums[..., 1] > 0].T
    uniform = np.log(windows * couplings.shape[-1]).sum()
    return float(entropy.sum() / uniform) if uniform else 1.0


def _regions(calls: Sequence[_LayerCall], classes: int) -> np.ndarray | None:
    """The activation that each lowest cell sends to each class: `[n, classes, *grid]`."""
    routed = [x for x in calls if isinstance(x.output, nn.Capsules)]
    if not routed:
        return None
    *lower, top = routed
    if top.couplings is None or top.output.activations.shape[1:] != (classes,):
        return None
    below = (lower[-1].output if lower else top.children).activations
    if not 3 <= below.ndim <= 5:
        return None
    if top.couplings[..., 0].size == below.size:
        flow = top.couplings.reshape(*below.shape, -1)
    elif top.couplings[0, ..., 0].size == below.shape[-1]:
        # After max pooling, only the most active capsule of each type has routed.
        is_top = below == below.max(tuple(range(1, below.ndim - 1)), keepdims=True)
        couplings = top.couplings.reshape(len(below), *[1] * (below.ndim - 2), -1, classes)
        flow = couplings * is_top[..., None]
    else:
        return None
    for call in reversed(lower):
        is_below = call.output.activations.shape == flow.shape[:-1]
        if call.couplings is None or not is_below or not geometry_of(call.layer).competes:
            break
        couplings = call.couplings.reshape(*flow.shape[:-2], -1, flow.shape[-2])
        flow = _per_child(call, couplings @ flow)
        below = call.children.activations
    return np.einsum("n...bk,n...b->nk...", flow, below)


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
