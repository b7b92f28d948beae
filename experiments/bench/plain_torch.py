"""The networks in PyTorch: einsum votes, broadcast and sum, the whole batch at once."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from experiments.bench.geometry import ITERATIONS, LAMBDAS
from experiments.bench.workloads import SEGCAPS_LAYERS

Params = Mapping[str, Tensor]


def _cells(side: int, stride: int | None, device: torch.device) -> Tensor:
    cells = torch.arange(side * side, device=device).reshape(side, side)
    if stride is None:
        return cells.reshape(1, -1)
    return cells.unfold(0, 3, stride).unfold(1, 3, stride).reshape(-1, 9)


def _offsets(side: int, pixels: int, device: torch.device) -> Tensor:
    centres = (torch.arange(side, device=device) * 4 + 8.5) / pixels
    corner = torch.stack([centres.repeat_interleave(side), centres.repeat(side)], -1)[..., None]
    return functional.pad(corner, (3, 0, 0, 2))[:, None, None]


def em_layer(
    params: Params,
    name: str,
    poses: Tensor,
    activations: Tensor,
    stride: int | None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A 3x3 layer on `[batch, side, side, types, 4, 4]`; with no stride, the class layer."""
    batch, side, _, types = activations.shape
    cells = _cells(side, stride, poses.device)  # [positions, slots]
    kernel = params[f"{name}/kernel"]
    beta_u, beta_a = (params[f"{name}/routing_params/{beta}"] for beta in ("beta_u", "beta_a"))
    poses = poses * torch.rsqrt(poses.square().mean((-2, -1), keepdim=True) + 1e-6)
    poses = poses.flatten(1, 2)[:, cells]
    inputs = activations.flatten(1, 2)[:, cells, :, None]
    if stride is None:
        votes = torch.einsum("bnkipq,ijqr->bnkijpr", poses, kernel) + offsets
    else:
        votes = torch.einsum("bnkipq,kijqr->bnkijpr", poses, kernel.flatten(0, 1))
    votes = votes.flatten(-2)

    def compete(logits: Tensor) -> Tensor:
        blank = logits.new_zeros(len(logits), side * side, types)
        index = cells.reshape(1, -1, 1).expand(len(logits), -1, types)
        peaks = logits.detach().amax(-1).flatten(1, 2)
        top = blank.scatter_reduce(1, index, peaks, "amax", include_self=False)
        weights = torch.exp(logits - top[:, cells, :, None])
        totals = blank.index_add(1, cells.flatten(), weights.sum(-1).flatten(1, 2))
        return weights / totals[:, cells, :, None]

    couplings = compete(votes.new_zeros(1, *votes.shape[1:-1]))
    expected_mass = couplings.sum((2, 3), keepdim=True)
    scores = votes.new_zeros(())
    for t, lam in enumerate(LAMBDAS):
        r = (couplings * inputs)[..., None]
        mass = r.sum((2, 3), keepdim=True) + 1e-12
        mean = (r * votes).sum((2, 3), keepdim=True) / mass
        squares = (votes - mean).square()
        variance = (r * squares).sum((2, 3), keepdim=True) / mass + 1.0
        cost = ((beta_u[:, None] + variance.log() / 2) * mass).mean(-1) / expected_mass
        logits = lam * (beta_a - cost)
        if t < ITERATIONS - 1:
            density = -(squares / (2 * variance)).sum(-1) - variance.log().sum(-1) / 2
            scores = scores + (functional.logsigmoid(logits) + density) / (ITERATIONS - 1)
            couplings = compete(scores)
    out = round(len(cells) ** 0.5)
    return mean.reshape(batch, out, out, -1, 4, 4), logits.sigmoid().reshape(batch, out, out, -1)


def to_torch_layout(name: str, x: Tensor) -> Tensor:
    """Convolution kernels as `[out, in, height, width]`, channels last in memory."""
    if name.endswith("conv/kernel"):
        return x.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return x


def from_torch_layout(name: str, x: Tensor) -> Tensor:
    """Undo `to_torch_layout`."""
    return x.permute(2, 3, 1, 0) if name.endswith("conv/kernel") else x


def _conv(params: Params, name: str, x: Tensor, stride: int) -> Tensor:
    x = x.permute(0, 3, 1, 2)
    y = functional.conv2d(x, params[f"{name}/kernel"], params.get(f"{name}/bias"), stride)
    return y.permute(0, 2, 3, 1)


def matrix_network(params: Params, images: Tensor) -> tuple[Tensor, Tensor]:
    """The class poses and activations of `MatrixCapsNet`."""
    x = _conv(params, "primary/conv", _conv(params, "conv", images, 2).relu(), 1)
    types = x.shape[-1] // 17
    capsules = x[..., :-types].unflatten(-1, (types, 4, 4)), x[..., -types:].sigmoid()
    capsules = em_layer(params, "conv_capsules_1", *capsules, 2)
    capsules = em_layer(params, "conv_capsules_2", *capsules, 1)
    offsets = _offsets(capsules[1].shape[1], images.shape[1], images.device)
    poses, activations = em_layer(params, "classes", *capsules, None, offsets)
    return poses[:, 0, 0], activations[:, 0, 0]


def _squash(s: Tensor) -> Tensor:
    squared = s.square().sum(-1, keepdim=True)
    return s * (squared + 1e-20).sqrt() / (1 + squared)


def capsnet(params: Params, images: Tensor) -> tuple[Tensor, Tensor]:
    """The class poses and activations of `CapsNet`."""
    x = _conv(params, "primary/conv", _conv(params, "conv", images, 1).relu(), 2)
    votes = torch.einsum(
        "biq,ijqr->bijr", _squash(x.reshape(len(x), -1, 8)), params["classes/kernel"]
    )
    logits = votes.new_zeros(votes.shape[:-1])
    for t in range(ITERATIONS):
        total = (logits.softmax(-1)[..., None] * votes).sum(1)
        poses = _squash(total + params["classes/routing_params/bias"])
        if t < ITERATIONS - 1:
            logits = logits + (votes * poses[:, None]).sum(-1)
    return poses, poses.norm(dim=-1)


def matrix_loss(params: Params, images: Tensor, targets: Tensor) -> Tensor:
    """The spread loss at a margin of 0.5."""
    activations = matrix_network(params, images)[1]
    gaps = (activations * targets).sum(-1, keepdim=True) - activations
    return ((1 - targets) * (0.5 - gaps).relu().square()).sum(-1).mean()


def capsnet_loss(params: Params, images: Tensor, targets: Tensor) -> Tensor:
    """The margin loss and the weighted reconstruction loss."""
    poses, lengths = capsnet(params, images)
    margin = targets * (0.9 - lengths).relu().square()
    margin = margin + 0.5 * (1 - targets) * (lengths - 0.1).relu().square()
    x = (poses * targets[..., None]).flatten(1)
    for k, activate in enumerate((torch.relu, torch.relu, torch.sigmoid)):
        x = activate(x @ params[f"decoder/layers/{k}/kernel"] + params[f"decoder/layers/{k}/bias"])
    return (margin.sum(-1) + 0.0005 * (x - images.flatten(1)).square().sum(-1)).mean()


def _summed_layer(
    params: Params, name: str, poses: Tensor, stride: int, transposed: bool, iterations: int
) -> Tensor:
    """A SegCaps layer on `[batch, types, height, width, length]`, whose grid is even."""
    kernel = params[f"{name}/kernel"][:, :, 0]  # [window, window, parents, length, out]
    weights = kernel.permute(2, 4, 3, 0, 1).flatten(0, 1)
    window = len(kernel)
    x = poses.flatten(0, 1).permute(0, 3, 1, 2)
    if transposed:
        x = functional.conv_transpose2d(x, weights.transpose(0, 1).flip(2, 3), None, stride, 1)
    else:
        before = (window - stride) // 2
        x = functional.pad(x, (before, window - stride - before) * 2)
        x = functional.conv2d(x, weights, None, stride)
    votes = x.permute(0, 2, 3, 1).unflatten(-1, (kernel.shape[2], -1)).unflatten(0, poses.shape[:2])
    logits = votes.new_zeros(votes.shape[:-1])
    for t in range(iterations):
        total = (logits.softmax(-1)[..., None] * votes).sum(1)
        parents = _squash(total + params[f"{name}/routing_params/bias"])
        if t < iterations - 1:
            logits = logits + (votes * parents[:, None]).sum(-1)
    return parents.movedim(3, 1)


def segcaps_loss(params: Params, images: Tensor, targets: Tensor) -> Tensor:
    """The squared error of `SegCaps`' foreground capsule's length."""
    padded = functional.pad(images, (0, 0, 2, 2, 2, 2))
    outputs = [_squash(_conv(params, "conv", padded, 1).relu())[:, None]]
    for k, (window, stride, _, _, skip) in enumerate(SEGCAPS_LAYERS):
        name = "classes" if window == 1 else f"layers/{k}"
        iterations = ITERATIONS if k else 1
        poses = _summed_layer(params, name, outputs[-1], stride, skip > 0, iterations)
        outputs.append(torch.cat([poses, outputs[skip - 1]], 1) if skip else poses)
    return (outputs[-1].norm(dim=-1).movedim(1, -1) - targets).square().mean()
