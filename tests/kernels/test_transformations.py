"""Whatever JAX does to a layer, the kernel gives what the equations give."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import capsjax
from capsjax import nn
from capsjax._kernels import _libraries
from tests.helpers import assert_close, weigh, whole_except
from tests.kernels.cases import Case

pytestmark = pytest.mark.usefixtures("native")

CASE = Case("em", "conv", (4,), (2,), (1,), "SAME", batch=4)
RULE = nn.EMRouting(iterations=2)
LAYER, CHILDREN = CASE.layer(routing=RULE), CASE.inputs()[0]


def loss(layer, children):
    return weigh(layer(children))


def calls(function, *args, platform=None):
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=platform and (platform,))
    return lowered.as_text().count("custom_call @capsjax")


def on_both(function, *args):
    results = []
    for name in ("native", "jax"):
        with capsjax.implementation(name):
            results.append(jax.jit(function)(*args))
    return results


def ensemble(layer):
    return jax.tree.map(lambda x: jnp.stack([x, 0.5 * x]), layer)


def mapped_loss(layer, children):
    return weigh(jax.vmap(layer)(children))


def scanned_loss(layer, children):
    return jax.lax.scan(lambda total, x: (total + loss(layer, x), None), 0.0, children)[0]


grad = functools.partial(jax.grad, argnums=(0, 1))
ON_THE_KERNEL = {
    "grad of vmap": grad(mapped_loss),
    "vmap of grad": jax.vmap(grad(loss), (None, 0)),
    "vmap over weights": lambda w, x: jax.vmap(jax.value_and_grad(loss), (0, None))(ensemble(w), x),
    "remat": grad(jax.checkpoint(loss)),
    "scan": grad(scanned_loss),
    "jacrev": jax.jacrev(lambda w, x: w(x).activations[0, 0]),
}
ON_THE_EQUATIONS = {
    "jvp": lambda w, x: jax.jvp(lambda w, x: w(x), (w, x), (w, x)),
    "jacfwd": jax.jacfwd(
        lambda w, x: w(x.replace(activations=x.activations * CHILDREN.activations)).activations, 1
    ),
    "forward over reverse": lambda w, x: jax.jvp(grad(loss), (w, x), (w, x)),
    "reverse over reverse": grad(lambda w, x: weigh(grad(loss)(w, x))),
    "reverse over forward": grad(lambda w, x: jax.jvp(loss, (w, x), (w, x))[1]),
}


@pytest.mark.parametrize(
    "name", whole_except(ON_THE_KERNEL | ON_THE_EQUATIONS, "grad of vmap", "remat", "jvp")
)
def test_transformations_agree(name):
    function = (ON_THE_KERNEL | ON_THE_EQUATIONS)[name]
    assert_close(*on_both(function, LAYER, CHILDREN), 2e-4)
    if name in ON_THE_KERNEL:
        assert calls(function, LAYER, CHILDREN) >= 2  # Forward and backward.


@pytest.mark.parametrize("rule", [nn.EMRouting, nn.DynamicRouting])
def test_stopped_gradients_agree(rule):
    def function(layer, children):
        return weigh(layer(children, return_couplings=True))

    layer = CASE.layer(routing=rule(stop_gradient=True))
    assert_close(*on_both(jax.value_and_grad(function, (0, 1)), layer, CHILDREN), 1e-4)


def test_the_temperature_the_floor_and_the_variances_have_gradients():
    def function(children, kernel, beta, lambdas, floor):
        options = {"inverse_temperature": lambdas, "variance_floor": floor}
        return weigh(capsjax.conv_em_routing(*children, kernel, beta, -beta, **options))

    args = CHILDREN, LAYER.kernel[...], jnp.arange(3.0) / 9, jnp.array([0.1, 0.2, 0.3]), 0.5
    assert_close(*on_both(jax.value_and_grad(function, range(5)), *args), 2e-4)


def test_coordinates_have_a_gradient():
    layer = Case("em", "class", (4,)).layer(routing=RULE)
    function = jax.grad(lambda x: weigh(layer(CHILDREN, coordinates=x)))
    found, want = on_both(function, np.linspace(0, 1, 4, dtype=np.float32)[:, None])
    assert_close(found, want, 1e-4)
    assert np.abs(found).min() > 1e-4


def test_bfloat16_rounds_the_same_votes():
    layer = CASE.layer(routing=RULE, dtype=jnp.bfloat16)
    found, want = on_both(lambda w, x: w(x), layer, CHILDREN)
    rounding = np.abs(want.poses - LAYER(CHILDREN).poses).mean()
    assert np.abs(found.poses - want.poses).mean() < rounding / 4 or jax.default_backend() == "gpu"
    assert_close(*on_both(grad(loss), layer, CHILDREN), 0.03)


def test_it_runs_outside_jit():
    with jax.disable_jit():
        found = grad(loss)(LAYER, CHILDREN)
    assert_close(found, jax.jit(grad(loss))(LAYER, CHILDREN))


def test_the_choice_applies_to_a_function_that_was_called_before():
    function = jax.jit(loss)
    assert calls(function, LAYER, CHILDREN) == 1
    with capsjax.implementation("jax"):
        assert calls(function, LAYER, CHILDREN) == 0


def test_a_subclass_keeps_the_kernel_unless_it_routes_differently():
    @dataclasses.dataclass(frozen=True)
    class Doubled(nn.EMRouting):
        def prepare(self, poses, activations):
            return 2 * super().prepare(poses, activations)

    @dataclasses.dataclass(frozen=True)
    class Halved(nn.EMRouting):
        def route(self, votes, params):
            poses, activations, couplings = super().route(votes, params)
            return poses, activations / 2, couplings

    doubled, halved = (CASE.layer(routing=rule(iterations=2)) for rule in (Doubled, Halved))
    assert calls(loss, doubled, CHILDREN) == 1
    assert_close(*on_both(loss, doubled, CHILDREN), 1e-4)
    assert_close(halved(CHILDREN).activations, LAYER(CHILDREN).activations / 2)
    with capsjax.implementation("native"), pytest.raises(ValueError, match="equations of Halved"):
        halved(CHILDREN)


def test_native_says_why_it_cannot():
    with capsjax.implementation("native"):
        with pytest.raises(ValueError, match="does not know"):
            CASE.layer(routing=nn.InvertedAttentionRouting())(CHILDREN)
        with pytest.raises(ValueError, match="float64"), jax.enable_x64(True):
            LAYER(nn.Capsules(*map(np.float64, CHILDREN)))
        with pytest.raises(ValueError, match="lowered for tpu"):
            calls(loss, LAYER, CHILDREN, platform="tpu")
    with pytest.raises(ValueError, match='"native", "jax" or'), capsjax.implementation("c"):
        pass


def test_other_platforms_get_the_equations():
    other = "cpu" if jax.default_backend() == "gpu" else "cuda"
    assert [calls(grad(loss), LAYER, CHILDREN, platform=x) for x in (other, "tpu")] == [0, 0]


@pytest.mark.parametrize("batch", ["4", "b"])
def test_an_export_and_its_gradient_hold_no_custom_call(batch):
    def function(poses, activations):
        return LAYER(nn.Capsules(poses, activations)).poses

    shapes = jax.export.symbolic_args_specs(tuple(CHILDREN), f"{batch}, ...")
    exported = jax.export.export(jax.jit(function))(*shapes)
    assert "capsjax_route_" not in exported.mlir_module() + exported.vjp().mlir_module()
    assert_close(exported.call(*CHILDREN), function(*CHILDREN), 1e-4)


def test_couplings_that_nobody_reads_are_not_made():
    def function(children):
        beta = jnp.zeros(3)
        return capsjax.conv_em_routing(*children, LAYER.kernel[...], beta, beta).poses.sum()

    for version in (function, jax.grad(function)):
        lines = jax.jit(version).lower(CHILDREN).as_text().splitlines()
        text = "".join(line for line in lines if "custom_call @capsjax" in line)
        assert "tensor<1x4x3x3x0xf32>" in text  # [groups, examples, positions, parents, children]
        assert "tensor<1x4x3x3x4xf32>" not in text


def test_a_kernel_that_gives_a_wrong_answer_is_not_used(monkeypatch):
    name = _libraries.load_library(jax.default_backend()).name
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    monkeypatch.setattr(_libraries.Route, "forward", lambda *_, **__: [jnp.zeros(16)])
    assert _libraries.load_named.__wrapped__(name) == "it gave a wrong answer to a test"
