import json
from pathlib import Path

import jax
import pytest

from experiments.bench import by_shape, plain_shapes
from experiments.bench.agreement import difference
from experiments.bench.jax_contenders import JaxContender, make_inputs
from experiments.bench.shapes import Shape
from experiments.bench.tables import render
from experiments.bench.workloads import COMPARED, EVERYONE, SEGMENTING, Work, operations
from tests.helpers import assert_close

RESULTS = Path(__file__).parents[2] / "experiments" / "results"


@pytest.mark.parametrize(
    "work", [Work("layer", 1, grid=(4, 4)), Work("capsnet", 1, "inference")], ids=str
)
def test_the_plain_baseline_computes_what_capsjax_does(work):
    values = []
    for name in ("capsjax", "plain JAX"):
        with jax.numpy_rank_promotion("allow"):
            contender = JaxContender(name, work, *make_inputs(work))
        contender.step()
        values.append(contender.values())
    assert difference(*values) < 1e-4
    assert difference({key: 1.01 * x for key, x in values[0].items()}, values[1]) > 5e-3


@pytest.mark.parametrize(
    ("kind", "rule", "grid"),
    [("class", "dynamic", (5,)), ("conv", "em", (5,)), ("summed", "dynamic", (4, 4))],
)
def test_the_plain_forms_of_a_shape_compute_what_capsjax_does(kind, rule, grid):
    shape = Shape(kind, rule, 2, 3, 4, (2, 3, 2), grid)
    params = by_shape.make_params(shape)
    expected = [x.ravel() for x in jax.jit(by_shape.ours(shape))(params)]
    for form in plain_shapes.forms(shape).values():
        with jax.numpy_rank_promotion("allow"):
            assert_close([x.ravel() for x in jax.jit(form)(params)], expected, 1e-4)


def test_the_count_of_operations():
    votes = 800 * 144 * 16 * 16
    assert operations(Work("layer", 32)) == 3 * 2 * votes * (4 + 3 * 2 + 2)
    assert operations(Work("layer", 32, rule="DynamicRouting")) == 3 * 2 * votes * (4 + 3 + 2)
    pairs = 25 * 72 * 16 + 9 * 144 * 16 + 144 * 10
    convolutions = 144 * 64 * (25 + 17 * 8)
    assert operations(Work("matrix-small", 1, "inference")) == 2 * (convolutions + pairs * 16 * 12)


def test_the_table_has_a_row_for_every_contender_and_rule():
    table = render(json.loads((RESULTS / "bench-cpu.json").read_text()))
    works = (COMPARED | SEGMENTING).values()
    for name in EVERYONE:
        assert table.count(f"| {name} |") == sum(name in names for names in works)
    assert table.count("Routing` |") == 8
