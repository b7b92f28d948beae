"""Whole networks. Each maps images `[..., height, width, channels]` to class `Capsules`."""

from capsjax.models._backbone import BackboneCapsNet as _BackboneCapsNet
from capsjax.models._capsnet import CapsNet
from capsjax.models._cnn import CNN
from capsjax.models._efficient import EfficientCapsNet
from capsjax.models._matrix import MatrixCapsNet
from capsjax.models._residual import ResidualCapsNet as _ResidualCapsNet
from capsjax.models._segcaps import SegCaps
from capsjax.models._unet import UNet as _UNet

__all__ = ["CNN", "CapsNet", "EfficientCapsNet", "MatrixCapsNet", "SegCaps"]

# By the names that run folders store. Some are reached only through a preset.
_NETWORKS = {
    network.__name__: network
    for network in (
        CNN, CapsNet, EfficientCapsNet, MatrixCapsNet, SegCaps,
        _BackboneCapsNet, _ResidualCapsNet, _UNet,
    )
}  # fmt: skip
