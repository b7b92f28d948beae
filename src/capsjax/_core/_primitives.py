"""The names that JAX may withdraw, all in one place.

If one is missing, capsjax's own primitives are not used. That costs speed and nothing else.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from capsjax._core._standard import is_standard

_missing: list[str] = []

try:
    from jax._src import dispatch
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir, partial_eval

    Zero, instantiate_zeros, is_undefined = ad.Zero, ad.instantiate_zeros, ad.is_undefined_primal
    lower_fun = mlir.lower_fun
except (ImportError, AttributeError) as error:
    _missing.append(str(error))
    Zero = instantiate_zeros = is_undefined = lower_fun = None  # type: ignore[assignment]


def has_primitives() -> bool:
    """Whether the function being traced may hold capsjax's own."""
    if _missing:
        _say_once()
    return not _missing and not is_standard()


@functools.cache
def _say_once() -> None:
    logging.getLogger("capsjax").warning(
        f"capsjax routes several times slower with this version of JAX ({_missing[0]}). Upgrade "
        "capsjax."
    )


def lowered(function: Callable[..., Any]) -> Callable[..., Any]:
    """A lowering rule from a JAX function with one result."""
    return lambda *args, **params: lower_fun(function, False)(*args, **params)


def define(
    name: str,
    *,
    run: Callable[..., Any],
    abstract: Callable[..., Any],
    transpose: Callable[..., Any],
    batch: Callable[..., Any],
    lowerings: Mapping[str | None, Callable[..., Any]],
    jvp: Callable[..., Any] | None = None,
    drop_unused: Callable[..., Any] | None = None,
    is_partitioned: bool = False,
) -> Any:
    """A primitive. Without `jvp` it is linear, and with `drop_unused` it has several results.

    If it `is_partitioned`, its lowering may use `custom_partitioning`.
    """
    if _missing:
        return None
    try:
        primitive = Primitive(name)
        primitive.def_impl(run)
        primitive.def_abstract_eval(abstract)
        if jvp is None:
            ad.deflinear2(primitive, transpose)
        else:
            ad.primitive_jvps[primitive] = jvp
            ad.primitive_transposes[primitive] = transpose
        batching.primitive_batchers[primitive] = batch
        if drop_unused is not None:
            primitive.multiple_results = True
            partial_eval.dce_rules[primitive] = drop_unused
        for platform, rule in lowerings.items():
            mlir.register_lowering(primitive, rule, platform=platform)
        if is_partitioned:
            dispatch.prim_requires_devices_during_lowering.add(primitive)
    except (AttributeError, TypeError) as error:
        _missing.append(str(error))
        return None
    return primitive
