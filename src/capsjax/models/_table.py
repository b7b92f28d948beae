"""The table of networks."""

from capsjax.models import (
    _backbone,
    _capsnet,
    _cnn,
    _efficient,
    _matrix,
    _oriented,
    _points,
    _residual,
    _segcaps,
    _segmenter,
    _unet,
)
from capsjax.models._blueprint import Blueprint

_FILES = (
    _backbone,
    _capsnet,
    _cnn,
    _efficient,
    _matrix,
    _oriented,
    _points,
    _residual,
    _segcaps,
    _segmenter,
    _unet,
)
# By the names that run folders store.
BLUEPRINTS: dict[str, Blueprint] = {x.BLUEPRINT.network.__name__: x.BLUEPRINT for x in _FILES}
