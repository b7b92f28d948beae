"""Long signals are answered as a whole, and no default loses what tells the targets apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import soundfile
from flax import nnx

from capsjax import data, training
from capsjax._spec import PRESETS
from capsjax._tasks._pooling import strongest
from capsjax.data._dataset import drawn_batch
from capsjax.nn import Capsules
from tests.helpers import assert_close, stripes
from tests.training import own
from tests.training.steps import configure

LABELS = np.arange(60) % 2
NAMES = np.array(["quiet", "event"])


class Peak(nnx.Module):
    """Logits from a signal's highest value."""

    def __init__(self, input_shape, num_classes, *, rngs):
        self.linear = nnx.Linear(1, num_classes, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x):
        return self.linear(x.max(1) - 0.75)


def signal(length, event_at=None, seed=0):
    values = np.random.default_rng(seed).uniform(-0.5, 0.5, length)
    if event_at is not None:
        values[event_at] = 1
    return values


def signals(length, count=60):
    return [signal(length, k * 997 % length if k % 2 else None, k) for k in range(count)]


def train(examples, folder, **settings):
    quick = {"model": Peak, "steps": 30, "learning_rate": 0.5, "progress": False}
    return training.train(examples, folder, axes="nl", **quick | settings)


@pytest.fixture(scope="module")
def on_clips(tmp_path_factory):
    return train((signals(90), NAMES[LABELS]), tmp_path_factory.mktemp("clips"))


def test_an_event_in_one_window_decides(on_clips):
    assert on_clips.result["background"] == "quiet"
    long = [signal(450), signal(450, 449), signal(450, 0), signal(40, 3)]
    labels = ["quiet", "event", "event", "event"]
    assert [x.label for x in training.predict(on_clips, long)] == labels
    assert training.evaluate(on_clips, (long, labels)).accuracy == 1
    found = [(x.window, x.label) for x in training.predict(on_clips, long[1], windows=True)]
    assert found == [((45 * k,), "event" if k == 8 else "quiet") for k in range(9)]


def test_long_recordings_are_trained_in_windows_and_resume(tmp_path):
    examples = signals(9000, 20), NAMES[LABELS[:20]]
    whole = train(examples, tmp_path / "whole", checkpoint_every=10)
    assert (whole.preprocessing.size, whole.preprocessing.windows) == ((1125,), 9)
    assert (whole.result["test_examples"], whole.result["test_accuracy"]) == (2, 1)
    found = training.predict(whole, [signal(20_000, 19_999), signal(20_000)])
    assert [x.label for x in found] == ["event", "quiet"]
    quick = {"model": Peak, "steps": 30, "learning_rate": 0.5, "checkpoint_every": 10}
    own.train_until(10, examples, tmp_path / "parts", axes="nl", progress=False, **quick)
    resumed = train(examples, tmp_path / "parts", checkpoint_every=10)
    assert_close(resumed.result["test_loss"], whole.result["test_loss"])


def test_a_step_sees_a_recording_at_new_places_each_time():
    ramps = [np.arange(6000.0 + k) + 10**4 * k for k in range(20)]
    split = data.load((ramps, LABELS[:20]), axes="nl", crop_size=1000).train
    windows = drawn_batch(split, np.zeros(8, int), [[k] for k in range(8)]).images
    own_values = set(ramps[split.sources[0]])
    for drawn in windows:
        seen = set(drawn[~np.isnan(drawn)].tolist())
        assert seen <= own_values and len(seen) > len(own_values) - 500
    assert len({np.nanmax(x[..., 0], 1).min() for x in windows}) == 8


def test_long_spectra_stay_whole():
    peaks = [signal(8000, slice(3000 + 200 * k, 3100 + 200 * k), n) for n, k in enumerate(LABELS)]
    dataset = data.load((peaks, LABELS), axes="nl")
    assert dataset.preprocessing.size == (8000,)
    assert not any(vars(configure(dataset, preset="cnn")[2].augmentation).values())


def test_each_class_takes_its_pose_from_its_own_window():
    activations = np.float32([[[0.9, 0.1, 0.3], [0.2, 0.7, 0.1], [0.6, 0.1, 0.2]]])
    output = Capsules(np.arange(9.0).reshape(1, 3, 3, 1, 1), activations)
    assert strongest(output, None).poses.ravel().tolist() == [0, 4, 2]
    assert_close(strongest(output, 0).activations, activations[:, 1])
    assert_close(strongest(jnp.asarray(activations[:, ::2]), 0), activations[:, 0])


def test_signals_in_other_units_are_refused_until_they_are_named(on_clips):
    examples = [signal(90), signal(90, 5)]
    low, high, _ = on_clips.preprocessing.levels
    for scale, offset in ((1000, 0), (0.001, 0), (1, 3.6)):
        other = [scale * x + offset for x in examples]
        with pytest.raises(ValueError, match="--pixel-range"):
            training.predict(on_clips, other)
        with pytest.raises(ValueError, match="--pixel-range"):
            training.evaluate(on_clips, (other, NAMES))
        named = (scale * low + offset, scale * high + offset)
        found = training.predict(on_clips, other, pixel_range=named)
        expected = training.predict(on_clips, examples)
        assert_close([x.activations for x in found], [x.activations for x in expected], 1e-3)


def test_other_data_has_baselines_too(on_clips):
    found = training.evaluate(on_clips, ([signal(90, 7, k) for k in range(99, 103)], ["quiet"] * 4))
    assert found.baselines.keys() == {"constant", "nearest_neighbour", "linear"}
    assert found.baselines["constant"] == 1 and found.accuracy == 0


def test_the_network_hears_how_loud_a_recording_is(tmp_path):
    for k in range(10):
        (tmp_path / str(k % 2)).mkdir(exist_ok=True)
        soundfile.write(tmp_path / f"{k % 2}/{k}.wav", signal(800, seed=k), 8000)
    dataset = data.load(tmp_path)
    network = configure(dataset, preset="cnn")[1]
    call = jax.jit(lambda arrays, x: network.skeleton.fill(arrays)(x))
    loud, soft = (call(network.first_arrays(), x * dataset.train.images([0])) for x in (1, 0.3))
    assert np.abs(loud - soft).max() > 0.01 * np.abs(loud).max()


@pytest.mark.parametrize(
    "preset", sorted(PRESETS.keys() - {"segcaps", "unet", "backbone-masks", "points"})
)
def test_no_preset_mirrors_or_stretches_a_users_images(preset):
    how = configure(data.load(stripes(shape=(32, 32))), preset=preset)[2].augmentation
    assert not how.flip and not how.zoom and (not how.rotate or preset == "oriented")


def test_no_fold_is_scaled_by_its_own_targets():
    values = np.arange(60.0) ** 2
    read = data.load((signals(20), values), axes="nl", task="regression").metadata
    fold = read.divide(type(read.options)(task="regression", fold=(0, 3)))
    assert_close(fold.metadata.targets.means[0], fold.train.labels.mean())
    assert abs(fold.train.labels.mean() - values.mean()) > 1
