"""What a user might bring: a model with state, a rule, an optimiser and a loss."""

import dataclasses
import signal

import jax
import optax
import pytest
from flax import nnx

import capsjax
from capsjax import nn, training


class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs, rate=0.2):
        self.conv = nnx.Conv(input_shape[-1], 4, (5, 5), 3, padding="VALID", rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        routing = nn.EMRouting(iterations=1)
        self.head = nnx.Sequential(
            nn.PrimaryCapsules(4, 2, (1, 1), rngs=rngs),
            nn.ClassCapsules(2, num_classes, routing=routing, rngs=rngs),
        )

    def __call__(self, images):
        return self.head(self.dropout(jax.nn.relu(self.norm(self.conv(images)))))


class Linear(nnx.Module):
    """The quickest model to compile. It returns logits."""

    def __init__(self, input_shape, num_classes, *, rngs):
        self.classes = nnx.Linear(input_shape[0], num_classes, rngs=rngs)

    def __call__(self, images):
        return self.classes(images.mean((-2, -1)))


class RowsVote(nnx.Module):
    """Each row of an image votes, and `em_routing` routes with some options."""

    def __init__(self, input_shape, num_classes, *, rngs, **options):
        self.votes = nnx.LinearGeneral(input_shape[1], (num_classes, 2), rngs=rngs)
        self.betas = nnx.Param(jax.numpy.zeros((2, num_classes)))
        self.options = tuple(options.items())

    def __call__(self, images):
        votes, activations = self.votes(images[..., 0]), images.mean((-2, -1))
        return capsjax.em_routing(votes, activations, *self.betas[...], **dict(self.options)).logits


@dataclasses.dataclass(frozen=True)
class Sharp(nn.Routing):
    sharpness: float = 2.0

    def route(self, votes, params):
        couplings = votes.softmax(self.sharpness * votes.values.mean(-2))
        poses = votes.weighted_sum(couplings)
        return poses, jax.nn.sigmoid(poses.mean(-1)), couplings


def loss(output, labels):
    return optax.softmax_cross_entropy_with_integer_labels(5 * output.activations, labels)


def optimizer(rate=0.05):
    """Its state has integers, bfloat16 and dictionaries."""
    inner = optax.inject_hyperparams(optax.adam, static_args="mu_dtype")(rate, mu_dtype="bfloat16")
    return optax.MultiSteps(inner, 2)


def train_until(step, *args, **options):
    """Stop a run as Ctrl-C does."""

    def stop(row):
        if row["step"] == step:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        training.train(*args, callbacks=[stop], **options)
