"""A capsule layer in Keras 3. Run it with KERAS_BACKEND=jax."""

import jax
import keras

import capsjax


class ClassCapsules(keras.layers.Layer):
    """Takes each cell's channels as vector capsules of 8, and routes them to the classes."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def build(self, shape: tuple[int, ...]) -> None:
        first = keras.initializers.RandomNormal(stddev=0.5)
        self.kernel = self.add_weight((shape[-1] // 8, self.classes, 8, 16), first)

    def call(self, features: jax.Array) -> jax.Array:
        poses = capsjax.squash(features.reshape(*features.shape[:-1], -1, 1, 8))
        children = capsjax.Capsules(poses, capsjax.capsule_length(poses, axis=(-2, -1)))
        rule = capsjax.DynamicRouting(use_bias=False)
        parents = capsjax.route_class(rule, children, self.kernel.value, coordinate_addition=False)
        return parents.activations


keras.utils.set_random_seed(0)
digits = capsjax.data.load().train
model = keras.Sequential([keras.layers.Conv2D(64, 19, 3), ClassCapsules(10)])
model.compile(keras.optimizers.Adam(3e-3), lambda labels, x: capsjax.margin_loss(x, labels))
targets = keras.utils.to_categorical(digits.labels[:512])
losses = model.fit(digits.images(range(512)), targets, epochs=8, verbose=0).history["loss"]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
