import re
import socket
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

from capsjax import chunking, implementation, nn, training
from capsjax._devices import is_first_host, make_mesh, own_share
from capsjax._runs import RunFolder, arrays_of
from capsjax._spec import PRESETS, Request
from capsjax.data._source import Source
from capsjax.models._table import BLUEPRINTS
from capsjax.routing import RULES
from capsjax.training._batches import batch_indices
from capsjax.training._plan import load_data
from tests.helpers import (
    TINY,
    assert_close,
    finish,
    flags,
    random_capsules,
    rule_name,
    run_python,
    start_python,
    stripes,
    whole_except,
)
from tests.training.steps import configure, segments, step_and_arguments


def losses(folder):
    return [row["loss"] for row in RunFolder(folder).read_metrics()]


def command(source, out, settings=TINY):
    return ["train", "--data", source, "--out", out, *flags(settings)]


@pytest.fixture(scope="module")
def one_device(stripes_file, tmp_path_factory):
    return training.train(stripes_file, tmp_path_factory.mktemp("one"), progress=False, **TINY)


@pytest.mark.whole
def test_four_devices_give_the_one_device_losses_and_resume_on_one(
    stripes_file, one_device, tmp_path
):
    arguments = ["-m", "tests.training.interrupted", "SIGTERM between rows"]
    finish(start_python(*arguments, *command(stripes_file, tmp_path), devices=4), 143)
    assert len(losses(tmp_path)) == 3
    run = training.train(stripes_file, tmp_path, progress=False, **TINY)
    assert_close(losses(tmp_path), losses(one_device.path))
    images = stripes(4)[0][..., None] / 255
    assert_close(run.model(images), one_device.model(images), 1e-4)


@pytest.mark.whole
def test_work_per_device_shrinks_and_batch_norm_spans_the_devices():
    assert "all equal" in run_python("-m", "tests.training.four_devices", devices=4)


def on_two_hosts(programs, source, root, status=0, other_source=None):
    sources = (source, other_source or source)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = {"coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "num_processes": 2}
    hosts = [
        start_python(
            "-m",
            *program,
            *command(sources[k], root / f"host{k}", TINY | cluster | {"process_id": k}),
            JAX_COORDINATOR_BIND_ADDRESS=cluster["coordinator"],
        )
        for k, program in enumerate(programs)
    ]
    try:
        return [finish(host, status) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.whole
def test_two_hosts_stop_together_and_resume_to_the_one_device_losses(
    stripes_file, one_device, tmp_path
):
    signalled = ["tests.training.interrupted", "SIGTERM between rows"]
    on_two_hosts([["capsjax"], signalled], stripes_file, tmp_path, 143)
    assert RunFolder(tmp_path / "host0").checkpoints.steps()[-1] == 3

    outputs = on_two_hosts([["capsjax"]] * 2, stripes_file, tmp_path)
    assert "keeps the run" in outputs[0]
    assert ["Test accuracy" in output for output in outputs] == [True, False]
    assert_close(losses(tmp_path / "host0"), losses(one_device.path))
    result = RunFolder(tmp_path / "host0").read_result()
    assert result == {
        key: pytest.approx(x, 1e-5) if isinstance(x, float) else x
        for key, x in one_device.result.items()
    }
    assert not (tmp_path / "host1").exists()


@pytest.mark.whole
def test_hosts_whose_data_differ_are_refused(stripes_file, tmp_path):
    np.savez(tmp_path / "other.npz", *stripes(60, seed=1))
    outputs = on_two_hosts([["capsjax"]] * 2, stripes_file, tmp_path, 1, tmp_path / "other.npz")
    assert all("The hosts' data differ" in output for output in outputs)
    assert not (tmp_path / "host0").exists()


def test_each_host_reads_the_rows_of_its_own_devices(monkeypatch):
    mesh = SimpleNamespace(size=4, devices=[SimpleNamespace(process_index=k) for k in (0, 0, 1, 1)])
    for host, rows in enumerate([[7, 6, 5, 4], [3, 2, 1, 0]]):
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        assert own_share(mesh, np.arange(8)[::-1]).tolist() == rows


def test_accumulation_and_the_memory_budget_keep_the_losses(stripes_file, one_device, tmp_path):
    with chunking(1):
        training.train(stripes_file, tmp_path, progress=False, accumulate=2, **TINY)
    assert_close(losses(tmp_path), losses(one_device.path))


def test_bfloat16_stays_near_float32(stripes_file, one_device, tmp_path):
    run = training.train(stripes_file, tmp_path, progress=False, dtype="bfloat16", **TINY)
    assert losses(tmp_path) != losses(one_device.path)
    assert_close(losses(tmp_path), losses(one_device.path), 0.03)
    assert {x.dtype.name for x in jax.tree.leaves(run.model)} == {"float32"}


def test_each_epoch_holds_every_example_once():
    seen = np.concatenate([batch_indices(10, 4, 0, step) for step in range(5)]).reshape(2, 10)
    assert np.sort(seen).tolist() == [list(range(10))] * 2
    assert seen[0].tolist() != seen[1].tolist()


def trace_step(**settings):
    step, arguments = step_and_arguments(make_mesh(jax.devices()[:1]), **settings)
    return step.trace(*arguments)


@pytest.mark.parametrize("preset", whole_except(PRESETS, "efficient"))
def test_every_preset_lowers_for_accelerators_without_cpu_workarounds(preset):
    for platform, dtype in (("cuda", "float32"), ("tpu", "bfloat16")):
        dtype = "float32" if preset == "points" else dtype
        traced = trace_step(preset=preset, dtype=dtype)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        # A GPU adds repeated indices in no fixed order.
        assert text.count('"stablehlo.scatter"') == text.count("unique_indices = true")
        assert "tf.aliasing_output" in text or "jax.buffer_donor" in text
        # A CPU's fence has one on a flag. Those of the points are for a GPU, and are on vectors.
        barriers = re.findall(r"stablehlo.optimization_barrier .*", text)
        assert all(preset == "points" and re.search(r"<\d+xf32>", x) for x in barriers)
        assert preset in ("cnn", "oriented", "points") or "stride = [2, 2]" in text
        assert ("bf16" in text) == (dtype == "bfloat16")


@pytest.mark.parametrize(("accumulate", "dtype"), [(1, "float32"), (2, "float32"), (2, "bfloat16")])
def test_cpu_convolutions_are_in_the_layout_that_has_a_fast_kernel(accumulate, dtype):
    if jax.default_backend() != "cpu":
        pytest.skip("about XLA's CPU back end")
    text = trace_step(preset="cnn", accumulate=accumulate, dtype=dtype).lower().compile().as_text()
    layouts = set(re.findall(r"dim_labels=([\w>-]+)", text))
    is_native = accumulate > 1 and 'custom_call_target="capsjax' in text
    assert layouts == (set() if is_native else {"b01f_01io->b01f"})


@pytest.mark.parametrize("routing", RULES)
def test_every_rule_can_be_named(routing):
    template = configure(routing=routing)[1].template
    assert template.classes.routing == template.conv_capsules_1.routing == RULES[routing]()


@pytest.mark.parametrize("preset", ["matrix-small", "matrix", "capsnet", "efficient", "cnn"])
@pytest.mark.whole
def test_presets_start_unsaturated_and_the_accelerators_plan_gives_the_same(preset):
    digits, network, _ = configure(preset=preset)
    model = network.skeleton.fill(jax.device_put(network.first_arrays()))
    images, labels = digits.train.images(range(3)), digits.train.labels[:3]

    def loss(model):
        activations = model(images).activations
        return activations[np.arange(3), labels].sum(), activations

    grads, activations = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert 0.005 < activations.min() < activations.max() < 0.95
    assert activations.std() > 0.003
    for name, grad in arrays_of(grads).items():
        if name.endswith("kernel") and not name.startswith("decoder"):
            assert 1e-7 < np.abs(grad).max() < 1e3, name
    with chunking(platform="gpu"):
        assert_close(jax.jit(loss)(model)[1], activations)


@pytest.mark.parametrize("preset", [x for x in PRESETS if x != "points"])
def test_every_preset_takes_8x8_images(preset):
    images, labels = stripes(shape=(8, 8), classes=2)
    source = (images, images > 99 if segments(preset) else labels)
    dataset = load_data(Request.of(Source(source), {"preset": preset}), None, False)[0]
    _, network, _ = configure(dataset, preset=preset)
    assert min(network.input_shape[:2]) >= BLUEPRINTS[PRESETS[preset].network].least_side
    inputs = dataset.train.images([0])
    output = jax.eval_shape(lambda x: network.skeleton.fill(x)(inputs), network.shapes)
    assert getattr(output, "activations", output).shape == (*dataset.train.labels[:1].shape, 2)


@pytest.mark.whole
def test_trains_on_68_classes_of_48x48x3(tmp_path):
    images = np.random.default_rng(0).random((68 * 3, 48, 48, 3))
    run = training.train((images, np.arange(68 * 3) % 68), tmp_path, progress=False, **TINY)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    assert run.model.decoder(run.model(images[:2])).shape == (2, 48, 48, 3)


def test_a_non_square_image_trains_the_cnn(tmp_path):
    source = stripes(90, shape=(28, 40))
    run = training.train(
        source, tmp_path, axes="nhw", progress=False, preset="cnn", steps=20, batch_size=8, shift=0
    )
    assert run.result["test_accuracy"] == 1


@pytest.mark.parametrize("routing", [nn.EMRouting(), nn.SelfRouting()], ids=rule_name)
def test_chunks_follow_the_platform_that_is_lowered_for(routing):
    layer = nnx.eval_shape(
        lambda: nn.ConvCapsules(16, 16, (3, 3), routing=routing, rngs=nnx.Rngs(0))
    )
    children = random_capsules(8, 7, 7, 16, pose_shape=(4, 4))
    with implementation("jax" if jax.default_backend() == "gpu" else "auto"):
        traced = jax.jit(lambda layer, x: layer(x)).trace(layer, children)
    all_votes = "tensor<8x25x16x16x144xf32>"
    assert all_votes in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert all_votes not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_the_first_host_is_the_one_that_was_started_as_number_0(monkeypatch):
    """On a TPU pod, it need not be JAX's process 0."""
    monkeypatch.setattr("jax._src.distributed.global_state.client", object())
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for started_as, index in ((0, 1), (1, 0)):
        monkeypatch.setattr("jax._src.distributed.global_state.process_id", started_as)
        monkeypatch.setattr(jax, "process_index", lambda index=index: index)
        assert is_first_host() == (started_as == 0)
