"""What is measured, and its count of operations."""

import dataclasses
import math

from experiments.bench.geometry import ITERATIONS


@dataclasses.dataclass(frozen=True)
class Work:
    """One layer's forward and backward pass, or a network's training step or inference."""

    network: str  # "layer", "matrix-small", "matrix" or "capsnet"
    batch: int
    mode: str = "train"  # or "inference"
    rule: str = "EMRouting"
    grid: tuple[int, int] = (7, 7)
    padding: str = "VALID"

    @property
    def name(self) -> str:
        """The row's title."""
        if self.network == "layer":
            return f"EM layer, forward and backward, batch {self.batch}"
        mode = "training step" if self.mode == "train" else "inference"
        return f"`{self.network}` {mode}, batch {self.batch}"


# The channels and the capsule types.
MATRIX_SIZES = {"matrix-small": (64, (8, 16, 16)), "matrix": (32, (32, 32, 32))}

COMPARED = (
    Work("layer", 32),
    *(
        Work(network, batch, mode)
        for mode in ("train", "inference")
        for network, batch in (("matrix-small", 32), ("matrix", 8), ("capsnet", 128))
    ),
)


def operations(work: Work) -> int:
    """Two per multiply-add of the textbook algorithm's products; a backward pass counts double.

    Products are the convolutions, the dense layers, the votes, and each sum over all the votes:
    two per M-step and one per E-step, or one per sum and per agreement in dynamic routing.
    """

    def em(positions: int, children: int, parents: int) -> int:
        return positions * children * parents * 16 * (4 + 2 * ITERATIONS + ITERATIONS - 1)

    if work.network == "layer":
        count = em(math.prod(side - 2 for side in work.grid), 144, 16)
    elif work.network == "capsnet":
        count = 400 * 81 * 256 + 36 * 81 * 256 * 256 + 1152 * 160 * (8 + 2 * ITERATIONS - 1)
        count += (work.mode == "train") * (160 * 512 + 512 * 1024 + 1024 * 784)
    else:
        a, (b, c, d) = MATRIX_SIZES[work.network]
        count = 144 * a * (25 + 17 * b) + em(25, 9 * b, c) + em(9, 9 * c, d) + em(1, 9 * d, 10)
    return 2 * count * work.batch * (3 if work.mode == "train" else 1)
