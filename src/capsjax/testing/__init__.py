"""Checks for rules, layers and networks of your own."""

from capsjax.testing._equivariance import check_equivariance
from capsjax.testing._routing import check_routing

__all__ = ["check_equivariance", "check_routing"]
