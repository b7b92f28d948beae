"""What a preset fills in for a data set, and the choice of its optimiser."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import tyro
from flax import nnx

from capsjax import data
from capsjax._runs import RunFolder
from capsjax._settings import NAMED_SETS
from capsjax._spec import Code, Settings, fill, given_in, resolve_settings
from capsjax.cli._flags import Flags
from capsjax.data._dataset import with_metadata
from capsjax.data._source import Source
from capsjax.training._optimizer import make_optimizer

ARCHITECTURE = ("routing", "channels", "types", "depth", "head", "coordinate_addition")
FIXTURES = Path(__file__).parents[1] / "fixtures"
TUNED = [(preset, name) for name, x in NAMED_SETS.items() for preset in x.recipes]


@pytest.fixture(scope="module")
def named():
    """One set of images, under the name of any built-in set."""
    digits = data.load("multimnist:sample")  # Large enough that no run is lengthened.
    return lambda name: with_metadata(digits, source=Source(name))


def resolve(settings, code, dataset):
    return resolve_settings(given_in(settings), {}, code, dataset)


@pytest.mark.parametrize(("preset", "name"), TUNED)
def test_a_built_in_set_changes_the_recipe_and_never_the_network(preset, name, named):
    tuned, plain = (resolve(Settings(preset=preset), Code(), named(x)) for x in (name, "sample"))
    assert Source(name).is_named
    assert tuned != plain
    assert all(getattr(tuned, key) == getattr(plain, key) for key in ARCHITECTURE)


def test_the_manual_lists_each_sets_recipe(named):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w-]+)` \| `(\w+)` \| `(--.*)` \|$", page, re.MULTILINE)
    assert sorted(row[:2] for row in rows) == sorted(TUNED)
    for preset, name, flags in rows:
        parsed = tyro.cli(Flags, args=flags.split(), config=(tyro.conf.DisallowNone,))
        given = Settings(preset=preset, **given_in(parsed))
        by_name = resolve(Settings(preset=preset), Code(), named(name))
        assert resolve(given, Code(), named("sample")) == by_name


def test_flags_win_over_a_sets_recipe(named):
    given = Settings(preset="matrix-small", steps=7, rotate=0, muon=False)
    found = resolve(given, Code(), named("mnist"))
    assert (found.steps, found.rotate, found.muon, found.loss) == (7, 0, False, "margin")


def test_own_code_wins_over_a_sets_recipe(named):
    code = Code(optimizer=optax.sgd(1), loss=lambda *_: 0)
    found = resolve(Settings(preset="matrix-small"), code, named("mnist"))
    assert (found.muon, found.learning_rate, found.loss, found.rotate) == (None, None, None, 8)


@pytest.mark.parametrize(
    ("preset", "muon", "is_even"),
    [
        ("residual", None, True),
        ("residual", False, False),
        ("cnn", None, False),
        ("cnn", True, True),
    ],
)
def test_muon_moves_a_convolution_alike_in_every_direction(preset, muon, is_even):
    settings = fill(
        given_in(Settings(preset=preset, muon=muon, steps=10, learning_rate=0.01)), {}, Code(), ""
    )
    model = nnx.Dict(conv=nnx.Conv(2, 4, (3, 3), rngs=nnx.Rngs(0)))
    params = {"conv": {"kernel": np.zeros((3, 3, 2, 4), np.float32)}}
    lopsided = np.random.default_rng(0).normal(size=(18, 1)) + np.eye(18, 4)
    optimizer = make_optimizer(settings, model, True)
    grads = {"conv": {"kernel": np.float32(lopsided).reshape(3, 3, 2, 4)}}
    moves, _ = optimizer.update(grads, optimizer.init(params), params)
    sizes = np.linalg.svd(moves["conv"]["kernel"].reshape(18, 4), compute_uv=False)
    # Each entry moves by about a fifth of the rate, as it usually does under Adam.
    assert np.allclose(sizes, 0.2 * 0.01 * np.sqrt(18), rtol=0.35) == is_even


@pytest.mark.parametrize("muon", [False, True])
def test_weight_decay_shrinks_the_kernels_and_nothing_else(muon):
    given = Settings(preset="cnn", muon=muon, steps=10, learning_rate=0.01, weight_decay=0.5)
    model = nnx.Dict(conv=nnx.Conv(2, 4, (3, 3), rngs=nnx.Rngs(0)))
    optimizer = make_optimizer(fill(given_in(given), {}, Code(), ""), model, True)
    params = {"conv": {"kernel": np.ones((3, 3, 2, 4), np.float32), "bias": np.ones(4, np.float32)}}
    moves, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    np.testing.assert_allclose(moves["conv"]["kernel"], -0.01 * 0.5, rtol=1e-5)
    assert not moves["conv"]["bias"].any()


@pytest.mark.parametrize(
    ("preset", "muon"), [("residual", True), ("segcaps", True), ("matrix-small", False)]
)
def test_a_run_that_does_not_name_its_optimiser_keeps_the_one_it_had(preset, muon, tmp_path):
    config = json.loads((FIXTURES / "run-format-3/config.json").read_text())
    config["settings"]["preset"] = preset
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert RunFolder(tmp_path).read_spec().settings.muon is muon
