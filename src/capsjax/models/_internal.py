"""What `models` offers to capsjax's other packages, and not to its users."""

# ruff: noqa: F401
from capsjax.models import (
    _backbone,
    _capsnet,
    _cnn,
    _efficient,
    _matrix,
    _oriented,
    _residual,
    _segcaps,
    _segmenter,
    _unet,
)
from capsjax.models._backbones import BACKBONES, backbone_arrays, kind_of_backbone
from capsjax.models._blueprint import Blueprint
from capsjax.models._classifier import (
    has_backbone,
    has_logits_as_poses,
    primary_extent,
    standardize_inputs,
    take_features,
)

_FILES = (
    _backbone,
    _capsnet,
    _cnn,
    _efficient,
    _matrix,
    _oriented,
    _residual,
    _segcaps,
    _segmenter,
    _unet,
)
# By the names that run folders store.
BLUEPRINTS: dict[str, Blueprint] = {
    y.network.__name__: y for x in _FILES for y in (x.BLUEPRINT.for_arrays, x.BLUEPRINT) if y
}
