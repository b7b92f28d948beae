"""Runs a network over any number of examples, in batches of one size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from capsjax import data
from capsjax._devices import BATCH, make_mesh, own_share, replicate, shard
from capsjax._runs import Arrays, Run, Skeleton, arrays_of, spec_of
from capsjax._tasks import Scorer, Task
from capsjax.data._internal import Batch, apply_model, batch_of, crops, network_input


@dataclasses.dataclass(frozen=True)
class Forward:
    """What to compute of each example. Equal ones share a compiled program."""

    skeleton: Skeleton
    preprocessing: data.Preprocessing
    task: Task
    wanted: Literal["activations", "poses", "summaries and losses", "features"]
    multi_crop: bool = False

    def __call__(self, arrays: Arrays, batch: Batch) -> Any:
        views = crops(batch.images, self.preprocessing, several=self.multi_crop)

        def see(view: Array) -> Any:
            return apply_model(self.skeleton.fill(arrays), view, self.preprocessing)

        if self.wanted == "features":
            inputs = network_input(views[0], self.preprocessing)
            return self.skeleton.fill(arrays).backbone(inputs).astype(jnp.float32)
        if self.multi_crop:
            return lax.map(lambda x: self.task.activations(see(x)), jnp.stack(views)).mean(0)
        output = see(views[0])
        if self.wanted == "poses":
            return output.poses.astype(jnp.float32)
        activations = self.task.activations(output)
        if self.wanted == "activations":
            return activations
        # As at the end of the run, so that a rising margin does not look like getting worse.
        model = self.skeleton.fill(arrays)
        batch = batch._replace(images=views[0])
        losses = self.task.loss(model, output, batch, jnp.ones(()))
        return self.task.summarize(activations, batch.labels), losses


@functools.partial(jax.jit, static_argnames=("forward", "mesh"))
def _on_devices(forward: Forward, mesh: Mesh, arrays: Arrays, batch: Batch) -> Any:
    def gathered(arrays: Arrays, batch: Batch) -> Any:
        return lax.all_gather(forward(arrays, batch), BATCH, tiled=True)

    specs: dict[str, Any] = {"in_specs": (jax.P(), jax.P(BATCH)), "out_specs": jax.P()}
    return jax.shard_map(gathered, mesh=mesh, **specs, check_vma=False)(arrays, batch)


def in_batches(
    forward: Forward,
    arrays: Arrays,
    read: Callable[[np.ndarray], Batch],
    count: int,
    batch_size: int,
    mesh: Mesh | None = None,
) -> Iterator[Any]:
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


def map_examples(
    forward: Forward, arrays: Arrays, split: data.Split, batch_size: int, mesh: Mesh
) -> Any:
    """`forward` of every example."""
    results = in_batches(
        forward, arrays, functools.partial(batch_of, split), len(split), batch_size, mesh
    )
    return jax.tree.map(lambda *xs: np.concatenate(xs), *results)


def each_output(
    forward: Forward,
    arrays: Arrays,
    batch_size: int,
    read: Callable[[np.ndarray], np.ndarray],
    count: int,
) -> Iterator[np.ndarray]:
    """`forward` of one image after another, on this host. Bind three to get a `Scorer`."""
    for rows in in_batches(
        forward, arrays, lambda k: Batch(read(k), None), count, min(count, batch_size)
    ):
        yield from rows


def scorer(runs: Sequence[Run], wanted: Any = "activations", multi_crop: bool = False) -> Scorer:
    """What yields each image's activations or poses: the mean of some runs'."""

    def of_run(run: Run, *images: Any) -> Iterator[np.ndarray]:
        forward = Forward(
            Skeleton.of(run.model), run.preprocessing, spec_of(run).task(), wanted, multi_crop
        )
        # No larger than the batches that it was trained with.
        size = run.settings.batch_size // run.settings.accumulate
        return each_output(forward, arrays_of(run.model), size, *images)

    def score(read: Callable[[np.ndarray], np.ndarray], count: int) -> Iterator[np.ndarray]:
        each = (of_run(run, read, count) for run in runs)
        return (np.mean(rows, 0) for rows in zip(*each, strict=True))

    return score
