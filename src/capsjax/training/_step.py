"""One training step for any model, optimiser and task, over devices and parts of the batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx, traverse_util
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array

from capsjax import data
from capsjax._devices import BATCH
from capsjax._runs import Arrays, Skeleton, State, arrays_of, modules_of
from capsjax._spec import Resolved
from capsjax._tasks import Task
from capsjax._tasks._task import Output
from capsjax.data._augment import Augmentation, apply_model, augment
from capsjax.data._dataset import Batch
from capsjax.nn import Capsules
from capsjax.nn._convolution import suit_to_loop
from capsjax.training._samples import pose_loss, two_samples

_Means = tuple[Arrays, Array, Array]  # The gradients, the loss and the score.
_Sums = tuple[Arrays, _Means]


def nested(arrays: Arrays) -> dict[str, Any]:
    """Arrays as an optimiser sees them: in dictionaries that follow the model's attributes."""
    return traverse_util.unflatten_dict(arrays, sep="/")


def _for_this_device(keys: Array) -> Array:
    fold_in = jax.vmap(jax.random.fold_in, (0, None))
    return fold_in(keys.ravel(), lax.axis_index(BATCH)).reshape(keys.shape)


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model, an optimiser and a task, from which the training step is made."""

    skeleton: Skeleton
    trained: frozenset[str]  # The names of the arrays that the optimiser moves.
    optimizer: optax.GradientTransformation
    task: Task
    settings: Resolved
    preprocessing: data.Preprocessing

    @property
    def augmentation(self) -> Augmentation:
        """The settings of the same names."""
        names = (field.name for field in dataclasses.fields(Augmentation))
        return Augmentation(**{name: getattr(self.settings, name) for name in names})

    def first_state(self, arrays: Arrays) -> State:
        """The state before the first step."""
        trained = {name: x for name, x in arrays.items() if name in self.trained}
        others = {name: x for name, x in arrays.items() if name not in self.trained}
        return State(
            jnp.zeros((), jnp.int32),
            trained,
            others,
            self.optimizer.init(nested(trained)),
            jnp.zeros(3, jnp.float32),
            jnp.array([-jnp.inf, 0], jnp.float32),
        )

    def make_step(self, mesh: Mesh) -> Callable[[State, Batch, ArrayLike], tuple[State, Array]]:
        """The jitted `(state, batch, seed) -> (state, loss)`; it donates the state."""

        def training_step(state: State, batch: Batch, seed: Array) -> tuple[State, Array]:
            changed, means = self._gradients(state, self._augmented(batch, state.step, seed))
            grads, loss, score = lax.pmean(means, BATCH) if mesh.size > 1 else means
            update = optax.with_extra_args_support(self.optimizer).update
            updates, moments = update(
                nested(grads), state.optimizer, nested(state.trained), value=loss
            )
            updates = traverse_util.flatten_dict(updates, sep="/")
            trained = optax.apply_updates(state.trained, updates)
            totals = state.totals + jnp.stack([loss, score, jnp.ones_like(loss)])
            others = state.others | changed
            return State(state.step + 1, trained, others, moments, totals, state.best), loss

        # The layers loop over chunks of the batch, which would gather it unless inside shard_map.
        specs: dict[str, Any] = {"in_specs": (jax.P(), jax.P(BATCH), jax.P()), "out_specs": jax.P()}
        on_devices = jax.shard_map(training_step, mesh=mesh, **specs, check_vma=False)
        return jax.jit(on_devices, donate_argnums=0)

    def _augmented(self, batch: Batch, step: Array, seed: Array) -> Batch:
        # A key per place in the whole batch, so that the number of devices makes no difference.
        places = lax.axis_index(BATCH) * len(batch.labels) + jnp.arange(len(batch.labels))
        key = jax.random.fold_in(jax.random.key(seed), step)
        keys = jax.vmap(functools.partial(jax.random.fold_in, key))(places)
        change = functools.partial(augment, how=self.augmentation, preprocessing=self.preprocessing)
        if self._has_windows(batch):
            change = jax.vmap(change, (None, 0))
        return self.task.augmented(batch, functools.partial(jax.vmap(change), keys))

    def _has_windows(self, batch: Batch) -> bool:
        """Whether the examples are `[n, windows, length, channels]`."""
        return batch.images.ndim > 1 + len(self.preprocessing.input_shape)

    def _output(self, model: nnx.Module, batch: Batch) -> Output:
        if not self._has_windows(batch):
            return apply_model(model, batch.images, self.preprocessing)
        examples, windows, *shape = batch.images.shape
        output = apply_model(model, batch.images.reshape(-1, *shape), self.preprocessing)
        return self.task.pooled(
            jax.tree.map(lambda x: x.reshape(examples, windows, *x.shape[1:]), output)
        )

    def _gradients(self, state: State, batch: Batch) -> tuple[Arrays, _Means]:
        """What the model changes in itself, and this device's mean gradients, loss and score."""
        parts = self.settings.accumulate
        model = self.skeleton.fill(state.arrays)
        frozen = arrays_of(model, nnx.Any(nnx.Param, nnx.RngKey))

        def add_part(carry: _Sums, part: Batch) -> tuple[_Sums, None]:
            changing, sums = carry
            (loss, (score, changing)), grads = jax.value_and_grad(self._loss, has_aux=True)(
                state.trained, changing, state, part
            )
            return (changing, jax.tree.map(jnp.add, sums, (grads, loss, score))), None

        zero = jnp.zeros((), jnp.float32)
        changing = {name: x for name, x in state.others.items() if name not in frozen}
        start = (changing, (jax.tree.map(jnp.zeros_like, state.trained), zero, zero))
        if parts == 1:
            return add_part(start, batch)[0]
        # Interleaved, so that each part holds the same examples on any number of devices.
        batch = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
        (changing, sums), _ = lax.scan(add_part, start, batch)
        return changing, jax.tree.map(lambda x: x / parts, sums)

    def _loss(
        self, trained: Arrays, changing: Arrays, state: State, batch: Batch
    ) -> tuple[Array, tuple[Array, Arrays]]:
        model = self.skeleton.fill(state.others | changing | trained)
        model.train()
        model.set_attributes(nnx.BatchNorm, axis_name=BATCH, raise_if_not_found=False)
        if self.settings.freeze:
            model.set_attributes(nnx.BatchNorm, use_running_average=True, raise_if_not_found=False)
        if self.settings.accumulate > 1:
            suit_to_loop(model)
        is_shared = lax.axis_size(BATCH) > 1
        if is_shared:  # Each device must draw its own dropout.
            nnx.update(model, jax.tree.map(_for_this_device, nnx.state(model, nnx.RngKey)))
        if self.settings.pose_weight is not None:
            batch = two_samples(batch)
        output = self._output(model, batch)
        loss = self.task.loss(model, output, batch, state.step / self.settings.steps)
        if self.settings.pose_weight and isinstance(output, Capsules):
            loss += self.settings.pose_weight * pose_loss(output)
        score = self.task.score(self.task.activations(output), batch.labels)

        after = arrays_of(model)
        changed = {name: jnp.asarray(after[name], x.dtype) for name, x in changing.items()}
        if is_shared:  # Batch norm has shared its statistics itself.
            norms = tuple(modules_of(model, nnx.BatchNorm))
            for name, x in changed.items():
                if not name.startswith(norms) and after[name] is not changing[name]:
                    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
                    changed[name] = lax.pmean(x, BATCH) if is_float else lax.all_gather(x, BATCH)[0]
        return loss.mean(dtype=jnp.float32), (score, changed)
