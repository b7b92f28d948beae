"""The named data sets that have recipes of their own, chosen on their validation splits."""

import dataclasses
from collections.abc import Mapping

from capsjax._settings._recipe import Recipe


@dataclasses.dataclass(frozen=True)
class NamedSet:
    """A set that the presets suit as they are. Any other data counts as a user's own.

    Attributes:
        recipes: What changes for each preset.
        common: What changes for all of them, unless that says otherwise.
    """

    recipes: Mapping[str, Recipe] = dataclasses.field(default_factory=dict)
    common: Recipe = dataclasses.field(default_factory=Recipe)

    def recipe_for(self, preset: str) -> Recipe:
        """All that changes for a preset."""
        return self.common | self.recipes.get(preset, {})


_LONG = Recipe(muon=True, weight_decay=0.01, loss="margin")
# Fashion-MNIST's clothes are centred and upright, and fill the image.
_UPRIGHT = Recipe(shift=1, rotate=0.0, zoom=0.0)
_SMALLNORB = NamedSet(
    {
        "matrix-small": Recipe(
            epochs=None,
            steps=24_000,
            muon=True,
            learning_rate=1.5e-2,
            capsule_rate_factor=0.3,
            weight_decay=0.1,
            loss="spread",
            shift=0,
            rotate=15.0,
            zoom=0.2,
            jitter=0.1,
        )
    },
    common=Recipe(jitter=0.4),
)
_LIKE_MNIST = (
    "sample",
    "multimnist:sample",
    "affine_mnist:sample",
    "tfds:mnist",
    "tfds:mnist_corrupted",
    "tfds:emnist",
    "tfds:kmnist",
    "tfds:fashion_mnist",
)

NAMED_SETS = {
    **dict.fromkeys(_LIKE_MNIST, NamedSet()),
    "mnist": NamedSet(
        {
            "matrix-small": _LONG
            | Recipe(learning_rate=8e-3, batch_size=64, epochs=19, rotate=8.0, zoom=0.1)
        }
    ),
    "affine_mnist": NamedSet(
        {"matrix-small": _LONG | Recipe(learning_rate=1.5e-2, epochs=1.1, shift=0)}
    ),
    "multimnist": NamedSet({"capsnet-small": Recipe(epochs=2.5, shift=0)}),
    "fashion_mnist": NamedSet(
        {
            "matrix-small": Recipe(epochs=6, shift=0),
            "efficient": _UPRIGHT | Recipe(epochs=8),
            "cnn": _UPRIGHT,
            "residual": Recipe(epochs=17, learning_rate=5e-3, shift=1, flip=True),
        }
    ),
    "smallnorb": _SMALLNORB,
}
