"""Writes a JAX function of standard operations as an ONNX model, for any batch size.

jax2onnx would be the usual way, but it needs an older Orbax than the one that reads users' first
runs.
"""

# ruff: noqa: F401
from capsjax._onnx._convert import to_onnx
