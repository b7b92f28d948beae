"""Whole networks. Each maps examples `[..., *grid, channels]` to `Capsules` or to logits."""

from capsjax.models._backbone import BackboneCapsNet
from capsjax.models._capsnet import CapsNet
from capsjax.models._cnn import CNN
from capsjax.models._efficient import EfficientCapsNet
from capsjax.models._matrix import MatrixCapsNet
from capsjax.models._oriented import OrientedCapsNet
from capsjax.models._points import PointCapsNet
from capsjax.models._residual import ResidualCapsNet
from capsjax.models._segcaps import SegCaps
from capsjax.models._segmenter import BackboneSegmenter
from capsjax.models._unet import UNet

__all__ = [
    "CNN",
    "BackboneCapsNet",
    "BackboneSegmenter",
    "CapsNet",
    "EfficientCapsNet",
    "MatrixCapsNet",
    "OrientedCapsNet",
    "PointCapsNet",
    "ResidualCapsNet",
    "SegCaps",
    "UNet",
]
