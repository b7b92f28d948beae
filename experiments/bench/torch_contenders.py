"""PyTorch, eager and compiled, set up to do the same work on the same numbers."""

import importlib
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments.bench import plain_torch
from experiments.bench.workloads import FROM_TORCH, Work

_EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_layer.py"


def _function(work: Work) -> Callable[..., torch.Tensor]:
    def layer_loss(params: Any) -> torch.Tensor:
        parents = plain_torch.em_layer(params, "layer", params["poses"], params["activations"], 1)
        return parents[0].square().sum() + parents[1].square().sum()

    if work.network == "layer":
        return layer_loss
    if work.network == "segcaps":
        return plain_torch.segcaps_loss
    is_capsnet = work.network == "capsnet"
    if work.mode == "train":
        return plain_torch.capsnet_loss if is_capsnet else plain_torch.matrix_loss
    network = plain_torch.capsnet if is_capsnet else plain_torch.matrix_network
    return lambda params, images, _: network(params, images)[1]


def _through_capsjax() -> Callable[..., torch.Tensor]:
    """The EM layer's loss, by the manual's example."""
    routing = runpy.run_path(str(_EXAMPLE))["Routing"]
    betas = (f"layer/routing_params/{beta}" for beta in ("beta_u", "beta_a"))
    names = ("poses", "activations", "layer/kernel", *betas)
    return lambda params: sum(x.square().sum() for x in routing.apply(*map(params.get, names)))


class TorchContender:
    """`step` does the work once and waits for it; the first one compiles."""

    def __init__(self, name: str, work: Work, params: Any, batch: Any, device: str) -> None:
        torch.set_flush_denormal(True)  # As XLA does.
        torch.set_float32_matmul_precision("high")  # TF32 on a GPU, as in JAX.
        self._work, self._device = work, device
        self._params = {
            key: plain_torch.to_torch_layout(key, torch.tensor(x, device=device)).requires_grad_()
            for key, x in params.items()
        }
        self._batch = [torch.tensor(x, device=device) for x in batch]
        self._function = _through_capsjax() if name == FROM_TORCH else _function(work)
        if name == "torch.compile":
            if device == "cuda":  # With padded strides, PyTorch 2.11 fails in `scatter_reduce`.
                importlib.import_module("torch._inductor.config").comprehensive_padding = False
            self._function = torch.compile(self._function, fullgraph=True, dynamic=False)
        self._optimizer = torch.optim.Adam(self._params.values(), 1e-6, fused=True)

    def step(self) -> None:
        """Do the work once."""
        self._optimizer.zero_grad()
        with torch.set_grad_enabled(self._work.mode == "train"):
            self._output = self._function(self._params, *self._batch)
        if self._work.mode == "train":
            self._output.backward()
            if self._work.network != "layer":
                self._optimizer.step()
        if self._device == "cuda":
            torch.cuda.synchronize()

    def values(self) -> dict[str, np.ndarray]:
        """After the first step: its results and gradients."""
        values = {"activations": self._output}
        if self._work.mode == "train":
            grads = {k: plain_torch.from_torch_layout(k, x.grad) for k, x in self._params.items()}
            values = {"loss": self._output, **grads}
        return {key: x.detach().cpu().numpy() for key, x in values.items()}

    def memory(self) -> dict[str, int | None]:
        """The accelerator's peak."""
        peak = torch.cuda.max_memory_allocated() if self._device == "cuda" else None
        return {"temporary_bytes": None, "device_peak_bytes": peak}
