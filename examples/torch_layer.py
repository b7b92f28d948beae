"""A capsule layer in a PyTorch model. Tensors pass to JAX and back by DLPack."""

from typing import Any

import jax
import torch

import capsjax


def route(poses: Any, activations: Any, kernel: Any, beta_u: Any, beta_a: Any) -> tuple:
    children, params = capsjax.Capsules(poses, activations), {"beta_u": beta_u, "beta_a": beta_a}
    return tuple(capsjax.route_conv(capsjax.EMRouting(), children, kernel, params))


forward = jax.jit(lambda *arrays: jax.vjp(route, *arrays))
backward = jax.jit(lambda pull_back, *cotangents: pull_back(cotangents))


def to_jax(tensors: tuple) -> list[jax.Array]:
    return [jax.dlpack.from_dlpack(x.detach().contiguous()) for x in tensors]


class Routing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> tuple:
        parents, context.pull_back = forward(*to_jax(tensors))
        return tuple(map(torch.from_dlpack, parents))

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> tuple:
        return tuple(map(torch.from_dlpack, backward(context.pull_back, *to_jax(cotangents))))


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.primary = torch.nn.Conv2d(1, 4 * 17, 14, 7)
        self.kernel = torch.nn.Parameter(torch.eye(4) + 0.3 * torch.randn(3, 3, 4, 10, 4, 4))
        self.betas = torch.nn.Parameter(torch.tensor([[-0.6], [-0.2]]).repeat(1, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        cells = self.primary(images).movedim(1, -1).unflatten(-1, (4, 17))
        poses, activations = cells[..., 1:].unflatten(-1, (4, 4)), cells[..., 0].sigmoid()
        return Routing.apply(poses, activations, self.kernel, *self.betas)[1].flatten(1)


if __name__ == "__main__":
    torch.manual_seed(0)
    digits = capsjax.data.load().train
    images = torch.tensor(digits.images(range(32))).movedim(-1, 1)
    labels = torch.tensor(digits.labels[:32]).long()
    model, losses = Classifier(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images).logit(), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
