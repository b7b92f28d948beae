"""What is measured, and its count of operations."""

import dataclasses
import math

from experiments.bench.geometry import ITERATIONS


@dataclasses.dataclass(frozen=True)
class Work:
    """One layer's forward and backward pass, or a network's training step or inference."""

    network: str  # "layer", "matrix-small", "matrix", "capsnet" or "segcaps"
    batch: int
    mode: str = "train"  # or "inference"
    rule: str = "EMRouting"
    grid: tuple[int, int] = (7, 7)
    padding: str = "VALID"
    budget: int | None = None  # For `capsjax.chunking`.
    unroll: bool = False  # Have plain JAX's layer unrolled, as it is where JAX finds a GPU.
    side: int = 28  # Of a network's images.
    threads: int | None = None  # XLA's; by default one for each core.

    @property
    def trains(self) -> bool:
        """Whether the work ends with an update of the weights."""
        return self.mode == "train" and self.network != "layer"

    @property
    def name(self) -> str:
        """The row's title."""
        if self.network == "layer":
            rule = self.rule.removesuffix("Routing").replace("Dynamic", "Dynamic routing")
            return f"{rule} layer, batch {self.batch}"
        mode = "training step" if self.mode == "train" else "inference"
        size = "" if self.side == 28 else f", {self.side}x{self.side}"
        return f"`{self.network}` {mode}, batch {self.batch}{size}"


# The channels and the capsule types.
MATRIX_SIZES = {"matrix-small": (64, (8, 16, 16)), "matrix": (32, (32, 32, 32))}

OURS = ("capsjax", "capsjax, JAX equations")
TORCH = ("PyTorch eager", "torch.compile")
FROM_TORCH = "capsjax, called from PyTorch"
EVERYONE = (*OURS, "plain JAX", *TORCH)

# Each piece of work, and who does it.
COMPARED = {
    Work("layer", 32): (*EVERYONE, FROM_TORCH),
    Work("layer", 32, rule="DynamicRouting"): OURS,
    Work("matrix-small", 32): EVERYONE,
    Work("matrix-small", 32, side=48): OURS,
    Work("matrix", 8): EVERYONE,
    # Plain JAX would measure XLA's slow gradient of the 9x9 convolution, and not routing.
    Work("capsnet", 128): (*OURS, *TORCH),
    Work("matrix-small", 32, "inference"): EVERYONE,
}
SEGMENTING = {
    Work("segcaps", 2, side=120): ("capsjax", *TORCH),
    Work("segcaps", 1, side=512): ("capsjax", "PyTorch eager"),
}

# SegCaps' capsule layers: the window, the stride, the parents' types and length, and the number of
# the layer whose capsules a transposed one appends.
SEGCAPS_LAYERS = (
    (5, 2, 2, 16, 0), (5, 1, 4, 16, 0), (5, 2, 4, 32, 0), (5, 1, 8, 32, 0), (5, 2, 8, 64, 0),
    (5, 1, 8, 32, 0), (4, 2, 8, 32, 5), (5, 1, 4, 32, 0), (4, 2, 4, 16, 3), (5, 1, 4, 16, 0),
    (4, 2, 2, 16, 1), (1, 1, 1, 16, 0),
)  # fmt: skip


def operations(work: Work) -> int:
    """Two per multiply-add of the textbook algorithm's products; a backward pass counts double.

    Products are the convolutions, the dense layers, the votes, and each sum over all the votes:
    two per M-step and one per E-step, or one per sum and per agreement in dynamic routing.
    """

    sums = 3 * ITERATIONS - 1 if work.rule == "EMRouting" else 2 * ITERATIONS - 1

    def routed(positions: int, children: int, parents: int) -> int:
        return positions * children * parents * 16 * (4 + sums)

    if work.network == "layer":
        count = routed(math.prod(side - 2 for side in work.grid), 144, 16)
    elif work.network == "segcaps":
        count, sizes = work.side**2 * 25 * 16, [(work.side**2, 1, 16)]
        for window, stride, types, length, skip in SEGCAPS_LAYERS:
            below, children, columns = sizes[-1]
            cells = below * stride**2 if skip else below // stride**2
            passes = 1 if len(sizes) == 1 else 2 * ITERATIONS - 1
            each = (below if skip else cells) * window**2 * columns + cells * passes
            count += each * children * types * length
            sizes.append((cells, types + (sizes[skip - 1][1] if skip else 0), length))
    elif work.network == "capsnet":
        count = 400 * 81 * 256 + 36 * 81 * 256 * 256 + 1152 * 160 * (8 + 2 * ITERATIONS - 1)
        count += (work.mode == "train") * (160 * 512 + 512 * 1024 + 1024 * 784)
    else:
        a, (b, c, d) = MATRIX_SIZES[work.network]
        primary = (work.side - 5) // 2 + 1
        first = (primary - 3) // 2 + 1
        last = (first - 2) ** 2
        count = primary**2 * a * (25 + 17 * b) + routed(first**2, 9 * b, c)
        count += routed(last, 9 * c, d) + routed(1, last * d, 10)
    return 2 * count * work.batch * (3 if work.mode == "train" else 1)
