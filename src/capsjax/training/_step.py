"""One training step: augmentation, loss, gradients over devices and parts, and Adam."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from capsjax import losses
from capsjax.data._augment import Augmentation, augment, network_input
from capsjax.data._preprocessing import Preprocessing
from capsjax.models._classifier import Classifier
from capsjax.nn import Capsules
from capsjax.nn._convolution import suit_to_loop
from capsjax.training._devices import BATCH
from capsjax.training._network import Arrays, arrays_of, vote_kernel_names, with_arrays

_MAX_GRADIENT_NORM = 1.0


class Batch(NamedTuple):
    """Training examples. `parts` holds each label's own image, if the images are overlays."""

    images: Any
    labels: Any
    parts: Any = None


class State(NamedTuple):
    """All that a run needs to go on; a checkpoint stores exactly this."""

    step: Any
    params: Arrays
    batch_stats: Arrays
    first_moments: Arrays
    second_moments: Arrays
    totals: Any  # The loss, the accuracy and the steps, summed since the last row of metrics.


def initial_state(model: Classifier) -> State:
    """The state before the first step."""
    params = arrays_of(model, nnx.Param)
    zeros = jax.tree.map(jnp.zeros_like, params)
    stats = arrays_of(model, nnx.BatchStat)
    return State(jnp.zeros((), jnp.int32), params, stats, zeros, zeros, jnp.zeros(3, jnp.float32))


def is_correct(activations: Any, labels: Any) -> Any:
    """Whether the label is the most active class, or the k labels are the k most active."""
    xp = np if isinstance(activations, np.ndarray) else jnp
    if labels.ndim < activations.ndim:
        return activations.argmax(-1) == labels
    return xp.all(top_classes(activations, labels) == (labels > 0), -1)


def top_classes(activations: Any, labels: Any) -> Any:
    """Mark as many of the most active classes as each 0/1 row of labels has ones."""
    ranks = (-activations).argsort(-1, stable=True).argsort(-1)
    return ranks < labels.sum(-1, keepdims=True)


def learning_rate(settings: Any) -> optax.Schedule:
    """A linear warm-up over 5% of the run, then a cosine to zero."""
    warmup, peak = settings.steps // 20, settings.learning_rate
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, settings.steps)


def _class_loss(capsules: Capsules, labels: Array, step: Array, settings: Any) -> Array:
    activations = capsules.activations
    if settings.loss == "margin":
        return losses.margin_loss(activations, labels)
    if settings.loss == "spread":
        return losses.spread_loss(activations, labels, losses.spread_margin(step, settings.steps))
    if settings.routing is None:
        logits = capsules.poses[..., 0, 0]
    else:
        logits = jax.scipy.special.logit(activations.clip(1e-6, 1 - 1e-6))
    if labels.ndim == logits.ndim:
        return optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def _reconstruction_loss(decoder: Any, capsules: Capsules, batch: Batch) -> Array:
    if batch.parts is None:
        return losses.reconstruction_loss(decoder(capsules, batch.labels), batch.images)
    _, class_ids = lax.top_k(batch.labels, batch.parts.shape[1])
    return losses.reconstruction_loss(decoder.each(capsules, class_ids), batch.parts).mean(-1)


def make_step(template: Classifier, settings: Any, preprocessing: Preprocessing, mesh: Mesh) -> Any:
    """The jitted `(state, batch, seed) -> (state, loss)` for resolved settings; it donates."""
    how = Augmentation(
        **{f.name: getattr(settings, f.name) for f in dataclasses.fields(Augmentation)}
    )
    vote_kernels = vote_kernel_names(template)

    def loss_of(params: Arrays, stats: Arrays, batch: Batch, step: Array) -> tuple[Array, Any]:
        model = with_arrays(template, params | stats)
        model.set_attributes(use_running_average=False, axis_name=BATCH, raise_if_not_found=False)
        if settings.accumulate > 1:
            suit_to_loop(model)
        capsules = model(network_input(batch.images, preprocessing))
        loss = _class_loss(capsules, batch.labels, step, settings)
        if model.decoder is not None:
            loss += settings.reconstruction_weight * _reconstruction_loss(
                model.decoder, capsules, batch
            )
        accuracy = is_correct(capsules.activations, batch.labels).mean(dtype=jnp.float32)
        return loss.mean(), (accuracy, arrays_of(model, nnx.BatchStat))

    def augmented(batch: Batch, step: Array, seed: Array) -> Batch:
        # A key per place in the whole batch, so that the number of devices makes no difference.
        places = lax.axis_index(BATCH) * len(batch.labels) + jnp.arange(len(batch.labels))
        key = jax.random.fold_in(jax.random.key(seed), step)
        keys = jax.vmap(functools.partial(jax.random.fold_in, key))(places)
        change = functools.partial(augment, how=how, preprocessing=preprocessing)
        parts = batch.parts
        if parts is not None:
            parts = jax.vmap(jax.vmap(change, (None, 0)))(keys, parts)
        return Batch(jax.vmap(change)(keys, batch.images), batch.labels, parts)

    def gradients(state: State, batch: Batch) -> tuple[Arrays, Any]:
        """The batch statistics, and this device's mean gradients, loss and accuracy."""

        def add_part(carry: Any, part: Batch) -> tuple[Any, None]:
            stats, sums = carry
            (loss, (accuracy, stats)), grads = jax.value_and_grad(loss_of, has_aux=True)(
                state.params, stats, part, state.step
            )
            return (stats, jax.tree.map(jnp.add, sums, (grads, loss, accuracy))), None

        zero = jnp.zeros((), jnp.float32)
        start = (state.batch_stats, (jax.tree.map(jnp.zeros_like, state.params), zero, zero))
        if settings.accumulate == 1:
            return add_part(start, batch)[0]
        # Interleaved, so that each part holds the same examples on any number of devices.
        parts = jax.tree.map(
            lambda x: x.reshape(-1, settings.accumulate, *x.shape[1:]).swapaxes(0, 1), batch
        )
        (stats, sums), _ = lax.scan(add_part, start, parts)
        return stats, jax.tree.map(lambda x: x / settings.accumulate, sums)

    def stepped(name: str, x: Array, update: Array, rate: Any) -> Array:
        factor = settings.capsule_rate_factor if name in vote_kernels else 1
        return x - factor * rate * (update + settings.weight_decay * name.endswith("kernel") * x)

    def training_step(state: State, batch: Batch, seed: Array) -> tuple[State, Array]:
        stats, means = gradients(state, augmented(batch, state.step, seed))
        grads, loss, accuracy = lax.pmean(means, BATCH) if mesh.size > 1 else means
        grads, _ = optax.clip_by_global_norm(_MAX_GRADIENT_NORM).update(grads, optax.EmptyState())
        adam = optax.ScaleByAdamState(state.step, state.first_moments, state.second_moments)
        updates, adam = optax.scale_by_adam().update(grads, adam)
        rate = learning_rate(settings)(state.step)
        params = {name: stepped(name, x, updates[name], rate) for name, x in state.params.items()}
        totals = state.totals + jnp.stack([loss, accuracy, jnp.ones_like(loss)])
        return State(state.step + 1, params, stats, adam.mu, adam.nu, totals), loss

    # The layers loop over chunks of the batch, which would gather it unless inside shard_map.
    specs = (jax.P(), jax.P(BATCH), jax.P())
    sharded = jax.shard_map(
        training_step, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False
    )
    return jax.jit(sharded, donate_argnums=0)
