"""Runs a network over any number of examples, in batches of one size."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from capsjax import data
from capsjax._devices import BATCH, make_mesh, own_share, replicate, shard
from capsjax._runs import Arrays, Run, Skeleton, arrays_of, spec_of
from capsjax._tasks import Examples, Scorer, Task
from capsjax.data._augment import apply_model, crops, network_input
from capsjax.data._dataset import Batch, batch_of, windows_of
from capsjax.data._windows import Windows

Wanted = Literal["activations", "poses", "summaries and losses", "features", "output"]


@dataclasses.dataclass(frozen=True)
class Forward:
    """A forward pass, and the result that is wanted of it. Equal ones share a compiled program."""

    skeleton: Skeleton
    preprocessing: data.Preprocessing
    task: Task
    wanted: Wanted
    multi_crop: bool = False
    background: int | None = None  # For `Task.pooled`.

    def __call__(self, arrays: Arrays, batch: Batch) -> PyTree:
        views = crops(batch.images, self.preprocessing, several=self.multi_crop)

        def see(view: Array) -> PyTree:
            return apply_model(self.skeleton.fill(arrays), view, self.preprocessing)

        if self.wanted == "features":
            inputs = network_input(views[0], self.preprocessing)
            return self.skeleton.fill(arrays).backbone(inputs).astype(jnp.float32)
        if self.multi_crop:
            return lax.map(lambda x: self.task.activations(see(x)), jnp.stack(views)).mean(0)
        return self.of_output(arrays, see(views[0]), batch._replace(images=views[0]))

    def of_output(self, arrays: Arrays, output: Any, batch: Batch) -> PyTree:
        """What is wanted, from the model's output for a batch."""
        if self.wanted == "output":
            return output
        if self.wanted == "poses":
            return output.poses.astype(jnp.float32)
        activations = self.task.activations(output)
        if self.wanted == "activations":
            return activations
        # As at the end of the run, so that a rising margin does not look like getting worse.
        model = self.skeleton.fill(arrays)
        losses = self.task.loss(model, output, batch, jnp.ones(()))
        return self.task.summarize(activations, batch.labels), losses


@functools.partial(jax.jit, static_argnames=("forward", "mesh"))
def _on_devices(forward: Forward, mesh: Mesh, arrays: Arrays, batch: Batch) -> PyTree:
    def gathered(arrays: Arrays, batch: Batch) -> PyTree:
        return lax.all_gather(forward(arrays, batch), BATCH, tiled=True)

    in_specs = jax.P(), jax.P(BATCH)
    mapped = jax.shard_map(
        gathered, mesh=mesh, in_specs=in_specs, out_specs=jax.P(), check_vma=False
    )
    return mapped(arrays, batch)


def in_batches(
    forward: Forward,
    arrays: Arrays,
    read: Callable[[np.ndarray], Batch],
    count: int,
    batch_size: int,
    mesh: Mesh | None = None,
) -> Iterator[PyTree]:
    """`forward` of each batch.

    With a mesh, the arrays must already be on it; otherwise this host's devices share the work.
    """
    if mesh is None:
        mesh = make_mesh(jax.local_devices())
        arrays = replicate(mesh, arrays)
    size, pending = -(-batch_size // mesh.size) * mesh.size, None
    for start in range(0, count, size):
        # The last batch repeats the last image, so that there is only one shape to compile.
        indices = np.minimum(np.arange(start, start + size), count - 1)
        running = _on_devices(forward, mesh, arrays, shard(mesh, read(own_share(mesh, indices))))
        if pending is not None:  # The next batch is under way while this one is used.
            yield jax.device_get(pending)
        pending = running
    yield jax.tree.map(lambda x: np.asarray(x)[: count - start], pending)


def _through_windows(
    forward: Forward, arrays: Arrays, windows: Windows, labels: np.ndarray | None, batch_size: int
) -> PyTree:
    """`forward` of whole examples, whose windows' outputs are pooled."""
    arrays = jax.tree.map(np.asarray, arrays)
    of_windows = dataclasses.replace(forward, wanted="output", background=None)
    count = len(windows.places)
    outputs = _joined(
        in_batches(of_windows, arrays, lambda k: Batch(windows.read(k), None), count, batch_size)
    )
    pooled = (
        forward.task.pooled(jax.tree.map(itemgetter(np.s_[None, a:b]), outputs), forward.background)
        for a, b in itertools.pairwise(np.cumsum([0, *windows.counts]))
    )
    finish = jax.jit(Forward.of_output, static_argnums=0)
    return jax.device_get(finish(forward, arrays, _joined(pooled), Batch(None, labels)))


def _joined(batches: Iterable[PyTree]) -> PyTree:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *batches)


def map_examples(
    forward: Forward, arrays: Arrays, split: data.Split, batch_size: int, mesh: Mesh
) -> PyTree:
    """`forward` of every example."""
    if windows := windows_of(split):
        return _through_windows(forward, arrays, windows, split.labels, batch_size)
    read = functools.partial(batch_of, split)
    return _joined(in_batches(forward, arrays, read, len(split), batch_size, mesh))


def each_output(
    forward: Forward, arrays: Arrays, batch_size: int, read: Examples, count: int
) -> Iterator[np.ndarray]:
    """`forward` of one example after another, on this host. Bind three to get a `Scorer`."""
    if isinstance(read, Windows):
        yield from _through_windows(forward, arrays, read, None, batch_size)
        return
    size = min(count, batch_size)
    for rows in in_batches(forward, arrays, lambda k: Batch(read(k), None), count, size):
        yield from rows


def background_of(run: Run) -> int | None:
    """The id of the class that a finished run has found to mean no event."""
    name = (run.result or {}).get("background")
    return None if name is None else run.class_names.index(name)


def scorer(runs: Sequence[Run], wanted: Wanted = "activations", multi_crop: bool = False) -> Scorer:
    """What yields each image's activations or poses: the mean of some runs'."""

    def of_run(run: Run, read: Examples, count: int) -> Iterator[np.ndarray]:
        task = spec_of(run).task()
        skeleton = Skeleton.of(run.model)
        forward = Forward(skeleton, run.preprocessing, task, wanted, multi_crop, background_of(run))
        # No larger than the batches that it was trained with.
        size = run.settings.batch_size // run.settings.accumulate
        return each_output(forward, arrays_of(run.model), size, read, count)

    def score(read: Examples, count: int) -> Iterator[np.ndarray]:
        each = (of_run(run, read, count) for run in runs)
        return (np.mean(rows, 0) for rows in zip(*each, strict=True))

    return score
