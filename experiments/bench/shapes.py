"""The shapes that users bring: a fixed table, and a seeded random sweep."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

KINDS = ("function", "dense", "class", "conv", "summed")
WINDOW = 3  # Of `conv` on one axis, and of `summed` on two.


@dataclasses.dataclass(frozen=True)
class Shape:
    """One function or layer, forward and backward, with 3 iterations."""

    kind: str
    rule: str  # "dynamic" or "em"
    batch: int
    types: int  # The children of a function or a dense layer.
    parents: int
    pose: tuple[int, int, int]  # The rows, and a child's and a parent's columns.
    grid: tuple[int, ...] = ()

    @property
    def dim(self) -> int:
        """The entries of a vote."""
        return self.pose[0] * self.pose[2]

    @property
    def votes(self) -> int:
        """The entries of all the votes."""
        slots = WINDOW if self.kind == "conv" else 1
        return self.batch * math.prod(self.grid) * slots * self.types * self.parents * self.dim

    @property
    def weights(self) -> int:
        """The entries of the kernel."""
        own = {"function": 0, "conv": WINDOW * self.types, "summed": WINDOW**2}
        return own.get(self.kind, self.types) * self.parents * self.pose[1] * self.pose[2]

    @property
    def name(self) -> str:
        """The row's title."""
        rows, columns, out_columns = self.pose
        children = "x".join(f"{size:,}" for size in (*self.grid, self.types))
        entries = (str(x) if rows == 1 else f"{rows}x{x}" for x in (columns, out_columns))
        child, parent = entries
        if self.kind == "mind":
            return f"MIND: {self.batch:,}, {children}, {self.parents} of {self.dim}"
        if self.kind == "function":
            return (
                f"`{self.rule}_routing`: {self.batch:,}, {children}, {self.parents} of {self.dim}"
            )
        layer = (
            "Summed `ConvCapsules`" if self.kind == "summed" else f"`{self.kind.title()}Capsules`"
        )
        rule = ", EM" if self.rule == "em" else ""
        return f"{layer}{rule}: {self.batch:,}, {children} of {child}, {self.parents} of {parent}"


TABLE = (
    Shape("function", "dynamic", 128, 1152, 10, (1, 16, 16)),
    Shape("function", "em", 128, 1152, 10, (1, 16, 16)),
    Shape("function", "dynamic", 1, 1152, 10, (1, 16, 16)),
    Shape("function", "dynamic", 1024, 50, 4, (1, 64, 64)),
    Shape("dense", "dynamic", 128, 1152, 10, (1, 8, 16)),
    Shape("dense", "dynamic", 1024, 50, 4, (1, 64, 64)),
    Shape("dense", "dynamic", 8, 1024, 64, (1, 16, 64)),
    Shape("class", "dynamic", 8, 1, 16, (1, 256, 256), (128,)),
)

BEYOND_IMAGES = (
    Shape("mind", "dynamic", 1024, 50, 4, (1, 64, 64)),
    Shape("sequence", "dynamic", 8, 512, 64, (1, 768, 768)),
)

# So that plain JAX, which holds all the votes several times, ends in seconds.
_MOST_VOTES, _MOST_WEIGHTS = 2**23, 2**24


def _draw(random: np.random.Generator, kind: str, rule: str) -> Shape:
    def between(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    pose = (1, between(4, 256), between(4, 256))
    if random.random() < 0.3:
        side = between(2, 16)
        pose = (side, side, side)
    types = between(4, 2048)
    grid = ()
    if kind == "class":
        types = between(1, 16)
        grid = (between(4, 1024),)
    elif kind == "conv":
        types = between(1, 32)
        grid = (between(4, 128),)
    elif kind == "summed":
        types = between(1, 16)
        grid = (between(4, 64),) * 2
    return Shape(kind, rule, between(1, 1024), types, between(4, 64), pose, grid)


def sweep(seed: int, count: int) -> Iterator[Shape]:
    """Every kind and rule in turn, with sizes that are uniform in their logarithms."""
    random = np.random.default_rng(seed)
    for n in range(count):
        kind = KINDS[n % len(KINDS)]
        rule = "em" if n % 3 == 2 else "dynamic"
        shape = _draw(random, kind, rule)
        while shape.votes > _MOST_VOTES or shape.weights > _MOST_WEIGHTS:
            shape = _draw(random, kind, rule)
        yield shape
