"""Labelled examples from the package, folders, tables, arrays and TensorFlow Datasets."""

from capsjax.data._dataset import Dataset, Split
from capsjax.data._load import load
from capsjax.data._preprocessing import Preprocessing

__all__ = ["Dataset", "Preprocessing", "Split", "load"]
