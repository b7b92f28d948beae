"""Whole networks. Each maps images `[..., height, width, channels]` to class `Capsules`."""

from capsjax.models._capsnet import CapsNet
from capsjax.models._cnn import CNN
from capsjax.models._efficient import EfficientCapsNet
from capsjax.models._matrix import MatrixCapsNet
from capsjax.models._segcaps import SegCaps

__all__ = ["CNN", "CapsNet", "EfficientCapsNet", "MatrixCapsNet", "SegCaps"]
