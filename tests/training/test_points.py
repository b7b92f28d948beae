"""The preset for point clouds, from files and arrays through every command."""

import runpy

import jax
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import capsjax
from capsjax import data, training
from capsjax.cli import main
from capsjax.data._augment import Augmentation, augment
from capsjax.data._dataset import Batch
from capsjax.nn import Capsules
from capsjax.training._samples import pose_loss, two_samples
from tests.helpers import assert_close
from tests.training.steps import configure
from tests.training.test_without_capsjax import EXAMPLE

RANDOM = np.random.default_rng(0)
ENDINGS = ("off", "obj", "ply", "stl", "xyz")
TURN = Rotation.from_rotvec([1, -2, 0.5]).as_matrix()


def solid(name, k):
    if name == "cone":
        return trimesh.creation.cone(1, 2 + k / 10, sections=8)
    return trimesh.creation.box((1, 2, 3 + k / 10))


def save(mesh, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".xyz":
        np.savetxt(path, trimesh.sample.sample_surface(mesh, 300, seed=1)[0] + 5e6)
    else:
        mesh.export(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("solids")
    for name in ("box", "cone"):
        for k in range(15):  # As ModelNet lays them out.
            split = "train" if k < 10 else "test"
            save(solid(name, k), root / name / split / f"{name}_{k}.{ENDINGS[k % 5]}")
    return root


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    small = {"channels": 8, "types": 1, "depth": 0, "iterations": 2, "batch_size": 4}
    quick = {"steps": 120, "learning_rate": 0.03, "crop_size": 128, "progress": False}
    return training.train(folder, tmp_path_factory.mktemp("run"), preset="points", **small, **quick)


def test_a_surface_is_sampled_by_area(folder):
    train = data.load(folder).train
    for row in (k for k, path in enumerate(train.sources) if path.parts[-3] == "box"):
        points = train.images([row])[0]
        points = points[~np.isnan(points[:, 0])]
        height = np.ptp(points[:, 2])
        assert_close(np.ptp(points, axis=0)[:2], np.array([1, 2]), 1e-3)
        on_ends = (points[:, 2] < points[:, 2].min() + 1e-4) | (
            points[:, 2] > points[:, 2].max() - 1e-4
        )
        assert abs(on_ends.mean() - 4 / (4 + 6 * height)) < 0.06


@pytest.mark.whole
def test_every_command(run, folder, tmp_path):
    assert (run.result["test_accuracy"], run.result["test_examples"]) == (1, 10)
    assert training.evaluate(run.path).accuracy == 1
    assert main(["data", str(folder), "--out", str(tmp_path / "examples.png")]) == 0
    assert "turns.png" in [x.name for x in training.inspect(run).pictures]
    cloud = RANDOM.exponential(size=(500, 3)) * [1, 2, 3]
    turned = RANDOM.permutation(cloud @ TURN.T + 1e6)
    first, second = (x.activations for x in training.predict(run, [cloud, turned]))
    assert_close(first, second, 1e-4)
    poses = training.embed(run, [cloud, turned])
    assert_close(capsjax.rotation_between(poses[0, 0], poses[1, 0]), TURN, 1e-2)
    np.save(tmp_path / "cloud.npy", turned)
    model = training.export(run, tmp_path / "model.onnx")
    alone = runpy.run_path(str(EXAMPLE))["predict"](str(model), str(tmp_path / "cloud.npy"))
    assert_close(alone, np.array([*second.values()]), 1e-3)
    assert training.export(run).exists()


@pytest.mark.whole
def test_odd_clouds_get_finite_answers(run):
    flat, gaps = RANDOM.random((2, 50, 3))
    gaps[::2, 1] = np.nan
    found = training.predict(run, [flat * [1, 1, 0], np.ones((1, 3)), gaps, gaps[1::2]])
    assert np.isfinite([[*x.activations.values()] for x in found]).all()
    assert_close(found[2].activations, found[3].activations)
    for cloud in (np.zeros((0, 3)), np.full((5, 3), np.nan), np.full((5, 3), np.inf)):
        with pytest.raises(ValueError, match=r"shape|NaN"):
            training.predict(run, [cloud])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.obj", ""),
        ("words.ply", "no mesh"),
        ("cut.off", "OFF\n4 2 0\n0 0 0\n1 0"),
        ("corner.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n"),
        ("line.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n2 0 0\n3 0 1 2\n"),
        ("nan.obj", "v 0 0 nan\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"),
    ],
)
def test_a_broken_mesh_is_named(run, name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
        training.predict(run, tmp_path / name)


def test_a_header_with_no_line_break_is_read_as_modelnet_writes_it(run, tmp_path):
    text = trimesh.exchange.off.export_off(solid("cone", 3))
    (tmp_path / "cone.off").write_text(text.replace("OFF\n", "OFF"))
    assert training.predict(run, tmp_path / "cone.off")[0].label == "cone"


def test_clouds_take_their_own_preset_and_no_normals():
    clouds, labels = RANDOM.random((10, 30, 6)), np.arange(10) % 2
    dataset = data.load((clouds[..., :3], labels), axes="npc")
    assert configure(dataset)[2].settings.preset == "points"
    with pytest.raises(ValueError, match="take the preset points"):
        configure(dataset, preset="cnn")
    with pytest.raises(ValueError, match="Leave out normals"):
        configure(data.load((clouds, labels), axes="npc"))


def test_a_cloud_is_shuffled_anew_and_its_padding_stays_last():
    cloud = np.float32(RANDOM.random((40, 3)))
    cloud[30:] = np.nan
    preprocessing = data.Preprocessing(size=(40,), channels=3, is_array=True, is_cloud=True)
    first, second = (
        np.asarray(augment(jax.random.key(k), cloud, Augmentation(), preprocessing)) for k in (0, 1)
    )
    assert sorted(first[:30].tolist()) == sorted(cloud[:30].tolist())
    assert np.isnan(first[30:]).all()
    assert set(first[:15, 0]) != set(second[:15, 0])


def test_two_samples_share_no_point_unless_the_cloud_is_small():
    clouds = np.float32(np.arange(600)[None, :, None].repeat(2, 0).repeat(3, 2))
    clouds[1, 100:] = np.nan
    samples = np.asarray(two_samples(Batch(clouds, np.arange(2))).images)[..., 0]
    assert np.concatenate(samples[:2]).tolist() == [*range(600)]
    assert samples[2, :100].tolist() == samples[3, :100].tolist() == [*range(100)]


def test_the_pose_loss_wants_equal_poses_with_two_directions():
    full, line = np.eye(4, 3), np.ones((4, 3))
    poses = np.float32([full, full, line, line, full, full[[1, 0, 2, 3]]])[:, None]
    equal, thin, other = pose_loss(Capsules(poses, np.ones((6, 1), np.float32)))[::2]
    assert equal < 0.1 and thin > 0.5 and other > 1
