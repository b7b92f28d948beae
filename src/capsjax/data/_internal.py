"""What `data` offers to capsjax's other packages, and not to its users."""

# ruff: noqa: F401
from capsjax.data._assemble import assemble, gather
from capsjax.data._augment import (
    Augmentation,
    apply_model,
    augment,
    crops,
    model_arguments,
    network_input,
)
from capsjax.data._dataset import (
    Batch,
    Entry,
    about,
    batch_of,
    drawn_batch,
    entries_of,
    tallies_of,
    wholes_of,
    with_reader,
)
from capsjax.data._found import SPLITS, ColumnError, Examples, Found, Options, split_name
from capsjax.data._images import (
    ImageFiles,
    MaskFiles,
    find_images,
    is_thumbnails,
    kind_of_file,
    stem_of,
)
from capsjax.data._inputs import Inputs, read_inputs
from capsjax.data._labels import Labels, class_name
from capsjax.data._load import as_loaded, find, load_with, make_options, refuse_idle_shares
from capsjax.data._manifest import ChangedError, Manifest
from capsjax.data._masks import Masks
from capsjax.data._scans import as_in_nifti, nifti_bytes
from capsjax.data._source import Place, Source
from capsjax.data._sources._folders import subfolders
from capsjax.data._targets import Targets
from capsjax.data._tiff import stack_bytes
from capsjax.data._values import Values
from capsjax.data._wholes import WholeImages, histogram, part_of
