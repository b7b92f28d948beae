"""ModelNet10's voxels, and made-up ones, as points on their surfaces."""

from pathlib import Path

import numpy as np

CLASSES = (
    "bathtub", "bed", "chair", "desk", "dresser",
    "monitor", "night_stand", "sofa", "table", "toilet",
)  # fmt: skip
POINTS = 2048


def surface_points(voxels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """`[POINTS, 3]`, spread evenly over the faces between full and empty voxels."""
    if not voxels.any():  # Such an object stays in the set, as a single place.
        return np.zeros((POINTS, 3), np.float32)
    padded = np.pad(voxels > 0, 1)
    corners = [np.argwhere(np.diff(padded, axis=axis)) for axis in range(3)]
    normals = np.repeat(np.arange(3), [len(x) for x in corners])
    faces = random.integers(len(normals), size=POINTS)
    within = random.random((POINTS, 3))
    within[np.arange(POINTS), normals[faces]] = 1
    return np.float32(np.concatenate(corners)[faces] + within - len(padded) / 2) / len(voxels)


def read_modelnet(path: Path, split: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The clouds and the class names of `"train"` or `"test"`. Each seed samples other points."""
    random = np.random.default_rng(seed)
    with np.load(path) as file:
        clouds = [surface_points(x, random) for x in file[f"X_{split}"]]
        return np.stack(clouds), np.array(CLASSES)[file[f"y_{split}"]]


def generated(count: int, points: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Chairs and tables of random proportions. Each seed samples other points of the same ones."""
    shapes, random = np.random.default_rng(0), np.random.default_rng(seed)
    names = np.array(["chair", "table"])[np.arange(count) % 2]
    clouds = []
    for name in names:
        width, depth, height = shapes.integers(12, 18, 3)
        voxels = np.zeros((32, 32, 32), bool)
        voxels[:width, :depth, height - 1] = True
        voxels[: width : width - 1, : depth : depth - 1, :height] = True
        voxels[:width, depth - 1, height:] = name == "chair"
        clouds.append(surface_points(voxels, random)[:points])
    return np.stack(clouds), names
