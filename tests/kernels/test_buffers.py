"""The kernel returns an error for buffers that do not fit, and never reads past them."""

import jax
import numpy as np
import pytest

from capsjax._core import Geometry
from capsjax._kernels import Operands, Route, RuleOptions, load_library

pytestmark = pytest.mark.usefixtures("native")

SHAPES = Operands(
    (4, 3, 4, 4),
    (2, 3, 4),
    (0, 16),
    (2, 3, 2, 4, 4),
    (2, 3, 2),
    (2, 3, 2),
    (2, 2),
    (2, 2, 0),
    (2, 2, 3, 0),
)


def call(**changes):
    library = load_library(jax.default_backend())
    route = Route(library, RuleOptions("em"), Geometry.sliding(2).over((3,)))
    operands = Operands(*(np.full((1, *shape), 0.5, np.float32) for shape in SHAPES))
    forward = jax.jit(lambda x: route.forward(x, keep=True))
    return jax.block_until_ready(forward(operands._replace(**changes)))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("kernel", (1, 3, 3, 4, 4), np.float32, "use kernel"),
        ("kernel", (1, 4, 3, 3, 4), np.float32, "shape of kernel"),
        ("kernel", (1, 4, 3, 4, 4), np.float16, "type of kernel"),
        ("params", (1, 2, 3, 3), np.float32, "shape of params"),
        ("params", (1, 2, 12), np.float32, "rank of params"),
        ("offsets", (1, 2, 16), np.float32, "shape of offsets"),
        ("poses", (1, 2, 2, 2, 4, 4), np.float32, "shape of windows"),
        ("activations", (1, 1, 3, 2), np.float32, "shape of activations"),
        ("log_first", (1, 2, 3, 2), np.int32, "type of log_first"),
        ("parent_mask", (1, 2, 2, 2), np.float32, "shape of parent_mask"),
        ("first_logits", (1, 2, 2, 3, 3), np.float32, "shape of first_logits"),
        ("scales", (1, 2, 0), np.float32, "shape of scales"),
    ],
)
def test_a_wrong_buffer_is_named(name, shape, dtype, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(**{name: np.ones(shape, dtype)})


def test_a_cell_outside_the_grid_is_padding(monkeypatch):
    np.testing.assert_allclose(call()[0], 1, rtol=1e-6)
    cells, positions = np.int32([[0, 1 << 30], [-5, 3]]), np.int32([[0, -1], [2, 2], [9, 9]])
    monkeypatch.setattr(Geometry, "cells", lambda _: cells)
    monkeypatch.setattr(Geometry, "positions", lambda _: positions)
    poses = np.asarray(call()[0])
    np.testing.assert_allclose(poses[:, :, 0], 1, rtol=1e-6)
    assert not poses[:, :, 1].any()
