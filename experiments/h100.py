"""Compiles for an NVIDIA H100 on a machine with no card, and counts what XLA makes.

Nothing runs. It needs JAX's CUDA plugin and `ptxas`; `make model-h100` fetches them and sets the
environment. `python -m experiments.h100` prints XLA's model of some of the benchmark's layers.
"""

import collections
import json
import math
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

import capsjax
from experiments.bench import by_shape, jax_contenders, plain_shapes, shapes
from experiments.bench.tables import table
from experiments.bench.workloads import OURS, Work

RESULT = Path(__file__).parent / "results" / "model-h100.json"

# The published figures of the 80 GB SXM card, under the names of XLA's GpuTargetConfigProto.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 }",
}
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<shape>.*?) (?P<op>[a-z][a-z-]*)\((?P<operands>.*?)\)(,|$)"
)


def cards(count: int = 1) -> list[Any]:
    """Devices that can be compiled for, but not run on."""
    card = " ".join(f"{key}: {value}" for key, value in _CARD.items())
    config = (
        f'gpu_device_info {{ {card} }} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    )
    topology = f"1x1x{count}"
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=topology).devices


def placed(tree: Any, mesh: Mesh, *spec: str) -> Any:
    """The shapes of some arrays, as they would lie on a mesh."""
    where = NamedSharding(mesh, jax.P(*spec))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)


def _bytes(shape: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(json.loads(f"[{axes}]")) for bits, axes in arrays)


def counts(compiled: Any) -> dict[str, float]:
    """Kernels, the bytes that they read and write, XLA's estimate, and temporary memory.

    Loops are multiplied out. An operand counts whole even if a slice is read, and no cache helps.
    """
    programs: dict[str, list[str]] = {}
    for line in compiled.as_text().splitlines():
        if start := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            lines = programs["ENTRY" if start[1] else start[2]] = []
        elif programs and _INSTRUCTION.match(line):
            lines.append(line)

    def add_up(program: str, times: int, totals: collections.Counter[str]) -> None:
        sizes = {}
        for line in programs[program]:
            found: Any = _INSTRUCTION.match(line)
            sizes[found["name"]] = _bytes(found["shape"])
            if found["op"] in ("while", "call"):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                body = re.findall(r"(?:body|to_apply)=%([\w.-]+)", line)[0]
                add_up(body, times * int(trips[1] if trips else 1), totals)
            elif found["op"] not in _FREE:
                touched = {found["name"], *re.findall(r"%([\w.-]+)", found["operands"])}
                estimates = re.findall(r'"exec_time_us":([\d.e+-]+)', line)
                totals["kernels"] += times
                totals["bytes"] += times * sum(sizes[name] for name in touched)
                totals["microseconds"] += times * float(estimates[0] if estimates else 0)

    totals: collections.Counter[str] = collections.Counter()
    add_up("ENTRY", 1, totals)
    return {**totals, "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}


def _counts_of(function: Any, *arguments: Any) -> dict[str, float]:
    lowered = function.lower(*placed(arguments, Mesh(np.array(cards()), ("card",))))
    return counts(lowered.compile({"xla_gpu_collect_cost_model_stats": True}))


def model(name: str, work: Work) -> dict[str, float]:
    """The counts of one contender of the benchmark."""
    params, batch = jax_contenders.make_inputs(work)
    state = jax_contenders.first_state(work, params)
    return _counts_of(jax_contenders.make_step(name, work), state, batch)


def model_shape(shape: shapes.Shape) -> dict[str, dict[str, float]]:
    """The counts of capsjax's equations and of the plain forms that use matrix products."""
    forms = {OURS[1]: by_shape.ours(shape)}
    for name, form in plain_shapes.forms(shape).items():
        if name != "broadcast":
            forms[f"plain JAX, {name}"] = form
    params = by_shape.make_params(shape)
    with capsjax.implementation("jax"):
        return {name: _counts_of(by_shape.gradient_of(x), params) for name, x in forms.items()}


def render(results: dict[str, Any]) -> str:
    """The counts as a table."""
    rows = (
        [
            work if name == OURS[1] else "",
            name,
            x["kernels"],
            f"{x['bytes'] / 1e9:.2f}",
            f"{x['temporary_bytes'] / 1e6:,.0f}",
            f"{x['microseconds'] / 1e3:.2f}",
        ]
        for work, contenders in results["works"].items()
        for name, x in contenders.items()
    )
    header = ["Contender", "Kernels", "Moved, GB", "Temporary, MB", "XLA's estimate, ms"]
    return table(["A model for an H100, not a measurement", *header], rows, 2)


def main() -> None:
    """Model the layers, forward and backward; write the counts and print them."""
    work = Work("layer", 64, unroll=True)
    works = {work.name: {name: model(name, work) for name in (OURS[1], "plain JAX")}}
    works |= {shape.name: model_shape(shape) for shape in shapes.TABLE[-3::2]}
    results = {"jax": jax.__version__, "works": works}
    RESULT.write_text(json.dumps(results, indent=1) + "\n")
    print(render(results))


if __name__ == "__main__":
    main()
