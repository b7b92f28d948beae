"""MIND: route a user's past items to several interests, which one average would blur."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import capsjax

TOPICS, ITEMS, ENTRIES, INTERESTS, HISTORY = 24, 120, 6, 4, 24
random = np.random.default_rng(0)


def make_users(count: int) -> tuple[np.ndarray, ...]:
    """Each user likes three topics. An item's topic is its number modulo TOPICS."""
    topics = random.random((count, TOPICS)).argsort()[:, :3]
    chosen = np.take_along_axis(topics, random.integers(3, size=(count, HISTORY + 1)), 1)
    items = chosen + TOPICS * random.integers(ITEMS // TOPICS, size=chosen.shape)
    mask = np.arange(HISTORY) < random.integers(10, HISTORY + 1, (count, 1))
    logits = random.standard_normal((count, HISTORY, INTERESTS))  # Drawn, and never trained.
    return items[:, :-1], mask, logits, items[:, -1], topics


def routed(vectors: jax.Array, mask: jax.Array, logits: jax.Array) -> jax.Array:
    """The interests. A user with n items has log2(n) of them."""
    parent_mask = jnp.arange(1, INTERESTS + 1) <= jnp.log2(mask.sum(-1, keepdims=True))
    votes = vectors[:, :, None]  # One vote for all the interests.
    return capsjax.dynamic_routing(votes, logits=logits, mask=mask, parent_mask=parent_mask).poses


def averaged(vectors: jax.Array, mask: jax.Array, logits: jax.Array) -> jax.Array:
    """The control: one vector for each user."""
    return capsjax.squash(vectors.mean(1, keepdims=True, where=mask[..., None]) * 8)


def recall(interests_of: Callable[..., jax.Array]) -> float:
    """Train, and return the share of new users' topics that are among their best items'."""

    def scores(params: dict[str, jax.Array], history: jax.Array, *rest: jax.Array) -> jax.Array:
        interests = interests_of(params["items"][history] @ params["matrix"], *rest)
        return 4 * (interests @ params["items"].T).max(1)  # Each item by its nearest interest.

    def loss(params: dict[str, jax.Array], users: tuple[jax.Array, ...]) -> jax.Array:
        logits = scores(params, *users[:3])
        return optax.softmax_cross_entropy_with_integer_labels(logits, users[3]).mean()

    @jax.jit
    def step(params: optax.Params, state: optax.OptState, users: tuple[jax.Array, ...]) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(params, users), state)
        return optax.apply_updates(params, updates), state

    params = {"items": 0.3 * random.standard_normal((ITEMS, ENTRIES)), "matrix": np.eye(ENTRIES)}
    optimizer = optax.adam(0.03)
    state = optimizer.init(params)
    for _ in range(600):
        params, state = step(params, state, make_users(128))
    *users, _, topics = make_users(500)
    best = np.argsort(jax.jit(scores)(params, *users))[:, -15:]
    return float((best[:, :, None] % TOPICS == topics[:, None]).any(1).mean())


found, control = recall(routed), recall(averaged)
print(f"Planted interests recovered: {found:.0%} by routing, {control:.0%} by one vector")
assert found > 0.85 and found > control + 0.1
