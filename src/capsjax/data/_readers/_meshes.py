"""Meshes and point clouds, through trimesh."""

from pathlib import Path
from typing import Any

import numpy as np

from capsjax.data._preprocessing import CLOUD_POINTS
from capsjax.data._readers._header import Header, Opening, ReadOptions, check_room

_BYTES_PER_BYTE = 30  # That parsing a text file may take.


def read_mesh(path: Path, wanted: ReadOptions) -> Opening:
    """Points that are spread evenly over a mesh's area, or a cloud's own. Colours are not read."""
    import trimesh

    check_room(_BYTES_PER_BYTE * path.stat().st_size, path)

    def decode() -> np.ndarray:
        shape: Any = trimesh.load(path, process=False, skip_materials=True)
        if isinstance(shape, trimesh.Scene):
            shape = shape.to_geometry()
        vertices = np.asarray(getattr(shape, "vertices", ()), float)
        if not len(vertices) or vertices.shape[1:] != (3,):
            raise ValueError("it has no points in space")
        if not len(getattr(shape, "faces", ())):
            return vertices
        if not 0 <= shape.faces.min() <= shape.faces.max() < len(vertices):
            raise ValueError("a face has a corner that is not among its points")
        if not 0 < shape.area < np.inf:
            raise ValueError("its faces have no area, or a corner that is not finite")
        return np.asarray(trimesh.sample.sample_surface(shape, CLOUD_POINTS, seed=0)[0])

    yield Header((CLOUD_POINTS, 3), axes="npc"), decode
