import json
from pathlib import Path

import jax
import pytest

from experiments.bench.jax_contenders import JaxContender, make_inputs
from experiments.bench.processes import difference
from experiments.bench.tables import render
from experiments.bench.workloads import COMPARED, EVERYONE, Work, operations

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


def test_the_count_of_operations():
    votes = 800 * 144 * 16 * 16
    assert operations(Work("layer", 32)) == 3 * 2 * votes * (4 + 3 * 2 + 2)
    assert operations(Work("layer", 32, rule="DynamicRouting")) == 3 * 2 * votes * (4 + 3 + 2)
    pairs = 25 * 72 * 16 + 9 * 144 * 16 + 144 * 10
    convolutions = 144 * 64 * (25 + 17 * 8)
    assert operations(Work("matrix-small", 1, "inference")) == 2 * (convolutions + pairs * 16 * 12)


def test_the_table_has_a_row_for_every_contender_and_rule():
    table = render(json.loads((RESULTS / "bench-cpu.json").read_text()))
    for name in EVERYONE:
        assert table.count(f"| {name} |") == sum(name in names for names in COMPARED.values())
    assert table.count("Routing` |") == 7
