"""Tells XLA that a native call treats its groups and examples apart.

XLA cannot see into the call. Under an automatic mesh it would gather the batch onto every device,
and have each do all the work.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

Function = Callable[..., Sequence[Array]]


def may_be_partitioned() -> bool:
    """Whether XLA might spread the function being traced over several devices."""
    return jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().manual_axes


def partitioned(function: Function, operands: Sequence[bool], results: Sequence[bool]) -> Function:
    """Have each device call `function` on its own share.

    Every array's first axis is the group. The flags say which have the examples as their second.
    A result without them is a sum over them.
    """

    def sharding_rule(_: Any, operand_types: Any, result_types: Any) -> SdyShardingRule:
        names = (f"whole{k}" for k in itertools.count())
        whole: list[str] = []

        def mapping(x: Any, has_examples: bool) -> ArrayMapping:
            lead = ("groups", "examples") if has_examples else ("groups",)
            others = list(itertools.islice(names, len(x.shape) - len(lead)))
            whole.extend(others)
            return ArrayMapping(*lead, *others)

        inputs = tuple(map(mapping, operand_types, operands))
        outputs = tuple(map(mapping, result_types, results))
        return SdyShardingRule(inputs, outputs, need_replication_factors=tuple(whole))

    def partition(
        mesh: Mesh, operand_shapes: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[Any, ...]:
        spec = operand_shapes[operands.index(True)].sharding.spec
        groups, examples = (*spec, None, None)[:2]

        def sharding(has_examples: bool) -> NamedSharding:
            return NamedSharding(mesh, jax.P(groups, examples if has_examples else None))

        def on_each_device(*args: Array) -> list[Array]:
            pairs = zip(function(*args), results, strict=True)
            return [x if has or examples is None else lax.psum(x, examples) for x, has in pairs]

        return mesh, on_each_device, [*map(sharding, results)], tuple(map(sharding, operands))

    # The inner jit holds the function's constants, which custom_partitioning does not take.
    wrapped = custom_partitioning(lambda *args: list(jax.jit(function)(*args)))
    wrapped.def_partition(partition, sharding_rule=sharding_rule)
    return wrapped
