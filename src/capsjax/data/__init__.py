"""Labelled images from the package, folders, tables, arrays and TensorFlow Datasets."""

# The names with an underscore are for capsjax's other packages.
# ruff: noqa: F401
from capsjax.data._augment import Augmentation as _Augmentation
from capsjax.data._augment import augment as _augment_image
from capsjax.data._augment import crops as _crops
from capsjax.data._augment import network_input as _network_input
from capsjax.data._dataset import Dataset, Split
from capsjax.data._found import ColumnError as _ColumnError
from capsjax.data._found import Options as _Options
from capsjax.data._inputs import Inputs as _Inputs
from capsjax.data._inputs import like_run as _like_run
from capsjax.data._inputs import read_inputs as _read_inputs
from capsjax.data._load import is_generated as _is_generated
from capsjax.data._load import is_name as _is_name
from capsjax.data._load import load
from capsjax.data._load import load_with as _load_with
from capsjax.data._load import make_options as _make_options
from capsjax.data._masks import mask_image as _mask_image
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._sources._builtin import cache_folder as _cache_folder

__all__ = ["Dataset", "Preprocessing", "Split", "load"]
