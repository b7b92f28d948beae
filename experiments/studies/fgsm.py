"""Accuracy under the fast gradient sign attack, for the MNIST networks of the accuracy study."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from capsjax import models
from experiments.bench.tables import table
from experiments.studies import _measures as measures
from experiments.studies import accuracy
from experiments.studies._lab import Lab, command
from experiments.studies._tables import Results

PRESETS = ("matrix-small", "capsnet", "efficient", "cnn")
EPSILONS = (0.0, 0.05, 0.1, 0.2, 0.3)


@functools.partial(jax.jit, static_argnames="loss")
def harmful_signs(model: Any, images: jax.Array, labels: jax.Array, loss: str) -> jax.Array:
    """For each pixel, the direction that raises the best wrong class over the right one.

    It works on the scores that `loss` was given in training. The losses themselves would not do:
    they have no gradient on a confident example, which would make a network look robust.
    """

    def lead_of_wrong(images: jax.Array) -> jax.Array:
        poses, scores = model(images)
        if isinstance(model, models.CNN):
            scores = poses[..., 0, 0]
        elif loss == "cross-entropy":
            scores = jnp.log(scores + 1e-12) - jnp.log(1.000001 - scores)
        is_right = jax.nn.one_hot(labels, scores.shape[-1], dtype=bool)
        wrong = scores.max(-1, where=~is_right, initial=-jnp.inf)
        return (wrong - scores.sum(-1, where=is_right)).sum()

    return jnp.sign(jax.grad(lead_of_wrong)(images))


def main(lab: Lab) -> None:
    """Attack each network with its own gradient."""
    for preset in lab.chosen(PRESETS):
        run, result = accuracy.train(lab, f"{preset}-mnist")
        images, labels = measures.first_examples(lab, lab.load("mnist").test)
        attack = functools.partial(harmful_signs, loss=run.settings.loss)
        signs = measures.in_batches(attack, run.model, images, labels)
        accuracies = []
        for epsilon in EPSILONS:
            attacked = np.clip(images + epsilon * signs, 0, 1)
            found = measures.in_batches(measures.classify, run.model, attacked).activations
            accuracies.append(float((found.argmax(-1) == labels).mean()))
        attacks = {"attacked_examples": len(images), "epsilons": EPSILONS, "accuracies": accuracies}
        lab.save("fgsm", preset, result | attacks)


def render(results: Results) -> str:
    """The accuracy in percent at each epsilon."""
    rows = (
        [f"`{name}`", *(f"{100 * share:.1f}" for share in results[name]["accuracies"])]
        for name in PRESETS
        if name in results
    )
    return table(["Accuracy, %", *(f"ε = {epsilon:g}" for epsilon in EPSILONS)], rows)


def plot(results: Results, axes: Axes) -> None:
    """One curve per network."""
    for name, x in results.items():
        axes.plot(x["epsilons"], 100 * np.array(x["accuracies"]), "o-", label=name, ms=4)
    axes.set(xlabel="FGSM's ε, for pixels from 0 to 1", ylabel="MNIST test accuracy, %")
    axes.legend()


if __name__ == "__main__":
    command("fgsm", main, render, __doc__)
