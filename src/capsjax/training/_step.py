"""One training step for any model, optimiser and task, over devices and parts of the batch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx, traverse_util
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from capsjax import data
from capsjax._devices import BATCH
from capsjax._runs import Arrays, Skeleton, State, arrays_of
from capsjax._spec import Resolved
from capsjax._tasks import Task
from capsjax.data._internal import Augmentation, Batch, apply_model, augment
from capsjax.nn._internal import suit_to_loop


def nested(arrays: Arrays) -> dict[str, Any]:
    """Arrays as an optimiser sees them: in dictionaries that follow the model's attributes."""
    return traverse_util.unflatten_dict(arrays, sep="/")


@dataclasses.dataclass(frozen=True)
class Learner:
    """All that a step knows of a run."""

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

    def make_step(self, mesh: Mesh) -> Any:
        """The jitted `(state, batch, seed) -> (state, loss)`; it donates the state."""

        def training_step(state: State, batch: Batch, seed: Array) -> tuple[State, Array]:
            changed, means = self._gradients(state, self._augmented(batch, state.step, seed))
            grads, loss, score = lax.pmean(means, BATCH) if mesh.size > 1 else means
            update = optax.with_extra_args_support(self.optimizer).update
            updates, moments = update(
                nested(grads), state.optimizer, nested(state.trained), value=loss
            )
            trained = optax.apply_updates(
                state.trained, traverse_util.flatten_dict(updates, sep="/")
            )
            totals = state.totals + jnp.stack([loss, score, jnp.ones_like(loss)])
            others = state.others | changed
            return State(state.step + 1, trained, others, moments, totals, state.best), loss

        # The layers loop over chunks of the batch, which would gather it unless inside shard_map.
        specs: dict[str, Any] = {"in_specs": (jax.P(), jax.P(BATCH), jax.P()), "out_specs": jax.P()}
        return jax.jit(
            jax.shard_map(training_step, mesh=mesh, **specs, check_vma=False), donate_argnums=0
        )

    def _augmented(self, batch: Batch, step: Array, seed: Array) -> Batch:
        # A key per place in the whole batch, so that the number of devices makes no difference.
        places = lax.axis_index(BATCH) * len(batch.labels) + jnp.arange(len(batch.labels))
        key = jax.random.fold_in(jax.random.key(seed), step)
        keys = jax.vmap(functools.partial(jax.random.fold_in, key))(places)
        change = functools.partial(augment, how=self.augmentation, preprocessing=self.preprocessing)
        return self.task.augmented(batch, functools.partial(jax.vmap(change), keys))

    def _gradients(self, state: State, batch: Batch) -> tuple[Arrays, Any]:
        """What the model changes in itself, and this device's mean gradients, loss and score."""
        parts = self.settings.accumulate
        frozen = arrays_of(
            self.skeleton.fill(state.trained | state.others), nnx.Any(nnx.Param, nnx.RngKey)
        )

        def add_part(carry: Any, part: Batch) -> tuple[Any, None]:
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

    def _loss(self, trained: Arrays, changing: Arrays, state: State, batch: Batch) -> Any:
        model = self.skeleton.fill(state.others | changing | trained)
        model.train()
        model.set_attributes(nnx.BatchNorm, axis_name=BATCH, raise_if_not_found=False)
        if self.settings.freeze:
            model.set_attributes(nnx.BatchNorm, use_running_average=True, raise_if_not_found=False)
        if self.settings.accumulate > 1:
            suit_to_loop(model)
        is_shared = lax.axis_size(BATCH) > 1
        if is_shared:  # Each device must draw its own dropout.
            own = jax.vmap(jax.random.fold_in, (0, None))
            keys = nnx.state(model, nnx.RngKey)
            nnx.update(
                model,
                jax.tree.map(
                    lambda x: own(x.ravel(), lax.axis_index(BATCH)).reshape(x.shape), keys
                ),
            )
        output = apply_model(model, batch.images, self.preprocessing)
        loss = self.task.loss(model, output, batch, state.step / self.settings.steps)
        score = self.task.score(self.task.activations(output), batch.labels)

        after = arrays_of(model)
        changed = {name: jnp.asarray(after[name], x.dtype) for name, x in changing.items()}
        if is_shared:  # Batch norm has shared its statistics itself.
            norms = {
                "/".join(map(str, path))
                for path, x in nnx.iter_modules(model)
                if isinstance(x, nnx.BatchNorm)
            }
            for name, x in changed.items():
                if name.rpartition("/")[0] not in norms and after[name] is not changing[name]:
                    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
                    changed[name] = lax.pmean(x, BATCH) if is_float else lax.all_gather(x, BATCH)[0]
        return loss.mean(dtype=jnp.float32), (score, changed)
