"""The batch of each step: a function of the seed and the step alone, sent ahead of time."""

import collections
import functools
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jax.sharding import Mesh

from capsjax._devices import own_share, shard
from capsjax.data import Split
from capsjax.data._dataset import Batch, drawn_batch

_READ_AHEAD = 3


@functools.lru_cache(maxsize=2)
def _order(examples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(examples)


def batch_indices(examples: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """A step's stretch of the shuffled epochs, laid end to end."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), examples)
    return np.concatenate(
        [_order(examples, seed, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
    )


def batches(
    split: Split, batch_size: int, seed: int, steps: range, mesh: Mesh
) -> Generator[Batch, None, None]:
    """Yield the batches of `steps` on the devices. Each host reads only its own share."""

    def read(step: int) -> Batch:
        indices = own_share(mesh, batch_indices(len(split), batch_size, seed, step))
        seeds = ([seed, step, place] for place in own_share(mesh, np.arange(batch_size)))
        return shard(mesh, drawn_batch(split, indices, seeds))

    with ThreadPoolExecutor(1) as pool:
        pending = collections.deque(pool.submit(read, step) for step in steps[:_READ_AHEAD])
        for step in steps:
            if step + _READ_AHEAD in steps:
                pending.append(pool.submit(read, step + _READ_AHEAD))
            yield pending.popleft().result()
