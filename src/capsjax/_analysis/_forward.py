"""Runs a network over any number of examples, in batches of one size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from capsjax import data
from capsjax._devices import BATCH, make_mesh, own_share, replicate, shard
from capsjax._runs import Arrays, Run, Skeleton, arrays_of
from capsjax._tasks import Batch, Task


@dataclasses.dataclass(frozen=True)
class Forward:
    """What to compute of each example. Equal ones share a compiled program."""

    skeleton: Skeleton
    preprocessing: data.Preprocessing
    task: Task
    wanted: Literal["activations", "poses", "summaries", "with losses", "features"]
    multi_crop: bool = False

    def __call__(self, arrays: Arrays, batch: Batch) -> Any:
        views = data._crops(batch.images, self.preprocessing, several=self.multi_crop)

        def see(view: Array) -> Any:
            return self.skeleton.fill(arrays)(data._network_input(view, self.preprocessing))

        if self.wanted == "features":
            inputs = data._network_input(views[0], self.preprocessing)
            return self.skeleton.fill(arrays).backbone(inputs).astype(jnp.float32)
        if self.multi_crop:
            activations = lax.map(lambda x: self.task.activations(see(x)), jnp.stack(views)).mean(0)
        else:
            activations = self.task.activations(output := see(views[0]))
        if self.wanted in ("activations", "poses"):
            return output.poses if self.wanted == "poses" else activations
        summaries = self.task.summarize(activations, batch.labels)
        if self.wanted == "summaries":
            return summaries
        # As at the end of the run, so that a rising margin does not look like getting worse.
        model, batch = self.skeleton.fill(arrays), batch._replace(images=views[0])
        return summaries, self.task.loss(model, output, batch, jnp.ones(()))


@functools.partial(jax.jit, static_argnames=("forward", "mesh"))
def _on_devices(forward: Forward, mesh: Mesh, arrays: Arrays, batch: Batch) -> Any:
    def gathered(arrays: Arrays, batch: Batch) -> Any:
        return lax.all_gather(forward(arrays, batch), BATCH, tiled=True)

    specs: dict[str, Any] = {"in_specs": (jax.P(), jax.P(BATCH)), "out_specs": jax.P()}
    return jax.shard_map(gathered, mesh=mesh, **specs, check_vma=False)(arrays, batch)


def _in_batches(
    forward: Forward,
    arrays: Arrays,
    read: Callable[[np.ndarray], Batch],
    count: int,
    batch_size: int,
    mesh: Mesh | None,
) -> Iterator[Any]:
    if mesh is None:
        arrays = replicate(mesh := make_mesh(jax.local_devices()), arrays)
    size, pending = -(-batch_size // mesh.size) * mesh.size, None
    for start in range(0, count, size):
        # The last batch repeats the last image, so that there is only one shape to compile.
        indices = np.minimum(np.arange(start, start + size), count - 1)
        running = _on_devices(forward, mesh, arrays, shard(mesh, read(own_share(mesh, indices))))
        if pending is not None:  # The next batch is under way while this one is used.
            yield jax.device_get(pending)
        pending = running
    yield jax.tree.map(lambda x: np.asarray(x)[: count - start], pending)


def map_examples(
    forward: Forward, arrays: Arrays, split: data.Split, batch_size: int, mesh: Mesh | None = None
) -> Any:
    """`forward` of every example.

    With a mesh, the arrays must already be on it; otherwise this host's devices share the work.
    """

    def read(indices: np.ndarray) -> Batch:
        parts = split._read_parts and split._read_parts(indices)
        return Batch(split.images(indices), split.labels[indices], parts)

    results = _in_batches(forward, arrays, read, len(split), batch_size, mesh)
    return jax.tree.map(lambda *xs: np.concatenate(xs), *results)


def _of_run(
    run: Run, wanted: Any, count: int, multi_crop: bool = False
) -> tuple[Forward, Arrays, int]:
    """A run's batches are no larger than those it was trained with."""
    forward = Forward(Skeleton.of(run.model), run.preprocessing, run._task, wanted, multi_crop)
    size = min(count, run.settings.batch_size // run.settings.accumulate)
    return forward, arrays_of(run.model), size


def summaries_of(run: Run, split: data.Split, multi_crop: bool) -> np.ndarray:
    """The task's summary of each example of a split."""
    forward, arrays, size = _of_run(run, "summaries", len(split), multi_crop)
    return map_examples(forward, arrays, split, size)


def outputs_of(
    run: Run, inputs: data._Inputs, wanted: Literal["activations", "poses"]
) -> Iterator[np.ndarray]:
    """Each image's activations or poses, one after another."""
    forward, arrays, size = _of_run(run, wanted, count := len(inputs.paths))
    read = inputs.reader()
    for rows in _in_batches(forward, arrays, lambda k: Batch(read(k), None), count, size, None):
        yield from rows
