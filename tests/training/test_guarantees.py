"""Three guarantees, each tried on every case: no idle option, no lost file and no silent leak."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from PIL import Image

from capsjax import training
from capsjax._outputs import distinct_names
from capsjax._runs import RunNetwork, data_of
from capsjax._spec import PRESETS, Code, Request, resolve
from capsjax.cli import _commands, main
from capsjax.data._source import Source
from capsjax.training._job import make_learner
from capsjax.training._plan import load_data
from capsjax.training._step import nested
from tests.helpers import discs, stripes, write_folder, write_pairs
from tests.training import own
from tests.training.steps import CLOUDS, segments

# Values of which one differs from any preset's.
VALUES = {
    "routing": ("uniform",),
    "iterations": (5,),
    "channels": (12,),
    "depth": (2,),
    "width": (0.3,),
    "types": ((3,), (3, 3), (3, 3, 3)),
    "head": ("max_pool", "average_pool", "plain"),
    "coordinate_addition": (False,),
    "backbone": ("resnet50",),
    "freeze": (True,),
    "standardize": (True, False),
    "task": ("regression",),
    "axes": ("nlc",),
    "scale_each": (True,),
    "image_size": (40,),
    "pixel_range": ((9, 99),),
    "path_column": ("1",),
    "example_column": ("1",),
    "label_column": ("x",),
    "label_pattern": ("(.*)",),
    "split_column": ("1",),
    "group_column": ("1",),
    "group_pattern": ("(.*)",),
    "ignore_label": (2,),
    "background": (1,),
    "unmasked": ("skip",),
    "crop_size": (16,),
    "validation_share": (0.3,),
    "test_share": (0.3,),
    "holdout": ("random",),
    "steps": (7,),
    "epochs": (0.7,),
    "batch_size": (6,),
    "accumulate": (2,),
    "learning_rate": (0.3,),
    "muon": (True, False),
    "capsule_rate_factor": (3,),
    "weight_decay": (0.3,),
    "loss": ("margin", "cross-entropy", "dice", "absolute-error"),
    "class_weights": ((1, 2, 3),),
    "select_by": ("loss",),
    "patience": (2,),
    "shift": (5,),
    "reconstruction_weight": (0.3,),
    "pose_weight": (0.7,),
    "rotate": (5,),
    "zoom": (0.3,),
    "flip": (True, False),
    "jitter": (0.3,),
    "dtype": ("bfloat16",),
    "seed": (5,),
    "log_every": (3,),
    "checkpoint_every": (7,),
}
# These make other kinds of run, which have tests of their own.
OF_KINDS = {"preset", "init_from", "folds"}
OF_THE_LOOP = (
    "steps",
    "batch_size",
    "accumulate",
    "patience",
    "seed",
    "log_every",
    "checkpoint_every",
    "pose_weight",
)
REPLACES = {"epochs": ["steps"], "crop_size": ["image_size"], "axes": ["image_size"]}
CASES = [{"preset": name} for name in PRESETS]
CASES += [{"preset": "residual", "head": "average_pool"}, {"preset": "demo", "head": "max_pool"}]
CASES += [
    {"preset": "backbone-masks", "head": "plain"},
    {"preset": "matrix-small", "task": "regression"},
]


def test_every_setting_has_values_to_try():
    assert {x.name for x in dataclasses.fields(training.Settings)} == VALUES.keys() | OF_KINDS


class Effect:
    """What the parts of a run come to under some settings, each worked out only if asked."""

    def __init__(self, settings):
        images, masks = discs(18, (20, 20))
        targets = masks if segments(settings["preset"]) else np.arange(18) % 3
        examples = CLOUDS if settings["preset"] == "points" else (images, targets)
        request = Request.of(Source(examples), settings)
        self.dataset = load_data(request, None, False)[0]
        self.spec = resolve(request, self.dataset)

    @functools.cached_property
    def network(self):
        return RunNetwork(self.spec, Code())

    def parts(self, name):
        spec = self.spec
        yield [getattr(spec.settings, x) for x in OF_THE_LOOP], spec.task()
        yield vars(spec.preprocessing), list(self.dataset.train.sources)
        if name in ("shift", "rotate", "zoom", "flip", "jitter"):
            yield make_learner(spec, self.network, Code()).augmentation
        yield str(self.network.skeleton.graph), str(self.network.shapes)
        learner = make_learner(spec, self.network, Code())
        yield learner.trained
        # One array of each kind is enough.
        kinds = {(x.split("/")[0], x.split("/")[-1]): x for x in sorted(learner.trained)}
        params = nested({x: self.network.shapes[x] for x in kinds.values() if x.endswith("kernel")})
        update = jax.make_jaxpr(lambda x: learner.optimizer.update(x, learner.optimizer.init(x), x))
        yield str(update(params))


@pytest.mark.whole
@pytest.mark.parametrize("case", CASES, ids=lambda x: "-".join(x.values()))
def test_every_setting_has_an_effect_or_is_refused(case):
    case = case | {"steps": 9, "image_size": None if case["preset"] == "points" else 32}
    plain = Effect(case)
    for name, values in VALUES.items():
        for value in values:
            settings = case | {name: value} | dict.fromkeys(REPLACES.get(name, ()))
            try:
                other = Effect(settings)
            except ValueError:
                continue
            if (
                getattr(other.spec.settings, name) != getattr(plain.spec.settings, name)
                or name == "epochs"
            ):
                pairs = zip(plain.parts(name), other.parts(name), strict=True)
                assert any(x != y for x, y in pairs), f"{name}={value} does nothing"


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    root, (images, masks) = tmp_path_factory.mktemp("masked"), discs(20)
    write_pairs(root, images, map(Image.fromarray, masks), "_mask.png")
    write_pairs(root / "other", images, map(Image.fromarray, 2 - masks))
    settings = {"preset": "unet", "channels": 2, "steps": 2, "progress": False}
    return training.train(root / "images", root / "run", masks=root / "masks", **settings)


@pytest.mark.whole
def test_other_masks_are_used_on_the_runs_own_split(masked, tmp_path):
    other = masked.path.parent / "other/masks"
    found, usual = training.evaluate(masked, masks=other), training.evaluate(masked)
    assert (found.examples, found.notes) == (usual.examples, []) and found.dice != usual.dice
    child = training.train(
        None, tmp_path, masks=other, background=2, init_from=masked, steps=1, progress=False
    )
    assert child._spec.data.place.masks == str(other)


def test_a_column_is_refused_for_the_runs_own_folders(trained):
    with pytest.raises(ValueError, match="--label-column is the level"):
        training.evaluate(trained, label_column="x")


def commands(trained, masked):
    """Each command that writes, with its arguments; and whether its --out is a folder."""
    images, pairs = trained.path.parent / "data", masked.path.parent / "images"
    return {
        "data": ([[images]], False),
        "evaluate": ([[trained.path], [masked.path]], True),
        "predict": ([[masked.path, pairs / "1.png"]], True),
        "embed": ([[trained.path, images]], False),
        "inspect": ([[trained.path], [masked.path]], True),
        "compare": ([[trained.path, masked.path]], False),
        "export": ([[trained.path]], False),
    }


@pytest.mark.parametrize("name", [name for name in _commands.COMMANDS if name != "train"])
@pytest.mark.whole
def test_a_command_replaces_its_own_files_and_no_others(name, trained, masked, tmp_path, capsys):
    each, is_folder = commands(trained, masked)[name]
    Image.fromarray(stripes(1)[0][0]).save(tmp_path / "mine.png")
    for number, arguments in enumerate(each):
        folder = tmp_path / str(number)
        command = [name, *map(str, arguments), "--out", str(folder if is_folder else folder / "x")]
        assert main(command) == main(command) == 0
        for path in list(folder.iterdir()):
            ours = path.read_bytes()
            for theirs in (b"precious", (tmp_path / "mine.png").read_bytes()):
                path.write_bytes(theirs)
                assert main(command) == 1 and path.read_bytes() == theirs
                assert f"{path} exists" in capsys.readouterr().err
            path.write_bytes(ours)


def test_no_two_outputs_share_a_name():
    names = ["scan", "scan", "scan-1", "SCAN", "other"]
    assert list(distinct_names(names)) == ["scan-1-1", "scan-2", "scan-1", "SCAN-4", "other"]


LINEAR = {"model": own.Linear, "steps": 2, "progress": False}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    root = tmp_path_factory.mktemp("leaks")
    write_folder(root / "data", *stripes(60), names="012")
    return training.train(root / "data", root / "run", **LINEAR)


def splits_of(run):
    manifest = data_of(run).manifest
    return {name: {entry.identity for entry in x} for name, x in manifest.splits.items()}


@pytest.mark.parametrize("options", [{"folds": 2}, {"test_share": 0.4}, {"validation_share": 0.4}])
def test_new_splits_of_what_the_first_weights_learnt_are_refused(options, parent, tmp_path):
    with pytest.raises(ValueError, match="would be measured on what it has learnt"):
        training.train(None, tmp_path / "run", init_from=parent, **options, **LINEAR)
    assert not (tmp_path / "run").exists()


def test_a_run_from_a_fold_keeps_its_splits_and_its_grandchild_remembers(parent, tmp_path):
    fold = training.train(parent.path.parent / "data", tmp_path / "folds", folds=2, **LINEAR).runs[
        0
    ]
    child = training.train(None, tmp_path / "child", init_from=fold, **LINEAR)
    assert splits_of(child) == splits_of(fold) and not child.result["leaks"]
    other = training.train(stripes(30, seed=7), tmp_path / "other", init_from=child, **LINEAR)
    assert (
        f"leave out {len(splits_of(fold)['train'])} of the 60"
        in training.evaluate(other, stripes(60)).notes[0]
    )


def test_of_grown_data_only_what_was_not_learnt_is_held_out(parent, tmp_path):
    images, labels = map(np.concatenate, zip(stripes(60), stripes(30, seed=1), strict=True))
    child = training.train((images, labels), tmp_path, init_from=parent, **LINEAR)
    ours = splits_of(child)
    assert len(ours["test"]) == 9 and splits_of(parent)["train"] <= ours["train"]


def test_a_figure_on_learnt_examples_says_so(parent, tmp_path, caplog):
    assert training.evaluate(parent).notes == []
    assert "trained on 48 of the 48" in training.evaluate(parent, split="train").notes[0]
    images, labels = stripes(60)
    names = np.array(parent.class_names)[labels]
    found = training.evaluate(parent, ([*images, 0 * images[0]], [*names, "0"]))
    assert found.examples == 13 and "leave out 48 of the 61" in found.notes[0]
    splits = {"train": stripes(30), "test": stripes(3)}
    assert not training.train(splits, tmp_path / "clean", **LINEAR).result["leaks"]
    copies = training.train(splits, tmp_path / "kept", holdout="random", **LINEAR)
    assert "of the 3 test examples" in copies.result["warnings"][0] and "flatters" in caplog.text
