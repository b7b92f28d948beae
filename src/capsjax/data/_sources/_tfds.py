"""Image classification sets from TensorFlow Datasets, and recipes for the papers' sets."""

import contextlib
import difflib
import importlib.util
import sys
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from capsjax._errors import InputError
from capsjax._files import cache_folder
from capsjax._text import listed
from capsjax.data._listing import Listing, Row, split_name
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._sources import _smallnorb as smallnorb
from capsjax.data._sources._arrays import Lazy, examples_in
from capsjax.data._sources._builtin import NETWORK_TIMEOUT

_PREPROCESSING = {
    "cifar10": Preprocessing(size=(32, 32), channels=3, crop=24, standardize=True),
    "svhn_cropped": Preprocessing(size=(32, 32), channels=3, standardize=True),
}
_NORB_FEATURES = ("label_category", "instance", "label_elevation", "label_azimuth")


def _images(builder: Any, split: str, keys: Sequence[str]) -> Lazy:
    """A split's images, with one or more features as their channels."""
    source = builder.as_data_source(split)
    *grid, channels = builder.info.features[keys[0]].shape
    is_fixed = None not in (*grid, channels)

    def image(row: int) -> np.ndarray:
        record = source[row]
        return np.concatenate([np.atleast_3d(record[key]) for key in keys], -1)

    shapes = [(*grid, channels * len(keys))] * len(source) if is_fixed else ()
    return Lazy(len(source), image, shapes)


def read_tfds(spec: str, folder: Path | None) -> Listing:
    """Read `NAME`, `smallnorb:azimuth` or `smallnorb:elevation`, preparing it if need be."""
    if not all(map(importlib.util.find_spec, ("array_record", "tensorflow_datasets"))):
        raise InputError(
            f"tfds:{spec} is read with the package array_record, which is not installed and has "
            "no build for some systems, such as Windows or Python 3.15. Try `pip install "
            "tensorflow-datasets`, or save the images in a folder or an .npz file."
        )
    import tensorflow_datasets as tfds

    name, _, views = spec.partition(":") if spec in smallnorb.NAMES else (spec, "", "")
    builder = _builder(tfds, name, folder or cache_folder() / "tfds")
    if folder is None and not builder.is_prepared():
        # TFDS's own folder is read but never written: TensorFlow code cannot open this format.
        with contextlib.suppress(InputError):
            shared = _builder(tfds, name, None)
            builder = shared if shared.is_prepared() else builder
    image_keys, label_key = _feature_keys(tfds, builder)
    if not builder.is_prepared():
        _prepare(tfds, builder, folder)

    undecoded = dict.fromkeys(image_keys, tfds.decode.SkipDecoding())
    if builder.name == "smallnorb":
        pairs = {x: _stereo_pairs(builder, x, undecoded) for x in ("train", "test")}
        return smallnorb.examples_of(pairs, views)
    names = [name.strip() for name in builder.info.features[label_key].names]
    rows, origins, unused = list[Row](), {}, []
    for word in builder.info.splits:
        split = split_name(word)
        source = builder.as_data_source(word, decoders=undecoded) if split else ()
        labels = [source[row][label_key] for row in range(len(source))]
        if split is None or split in origins or max(labels) < 0:  # Some sets keep theirs secret.
            unused.append(word)
            continue
        examples = zip(examples_in(_images(builder, word, image_keys)), labels, strict=True)
        rows += [Row(example, (names[label],), split) for example, label in examples if label >= 0]
        origins[split] = f"its {word} split"
    if len(set(names)) != len(names):
        raise InputError(f"tfds:{name} gives two classes the same name.")
    notes = [f"Left out the splits {listed(unused)}."] if unused else []
    preprocessing = _PREPROCESSING.get(builder.name)
    return Listing(rows, origins, names, preprocessing, notes).without_unused_classes()


def _stereo_pairs(builder: Any, split: str, undecoded: dict[str, Any]) -> smallnorb.StereoPairs:
    source = builder.as_data_source(split, decoders=undecoded)
    records = (source[row] for row in range(len(source)))
    table = np.array([[record[key] for key in _NORB_FEATURES] for record in records])
    images = _images(builder, split, list(undecoded))
    return smallnorb.StereoPairs(images, *table.T)


def _builder(tfds: ModuleType, name: str, folder: Path | None) -> Any:
    try:
        return tfds.builder(name, data_dir=folder, file_format="array_record")
    except tfds.core.DatasetNotFoundError:
        known = tfds.list_builders(with_community_datasets=False)
        close = difflib.get_close_matches(name, known)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise InputError(f"TensorFlow Datasets has no set {name!r}.{hint}") from None
    except (AssertionError, ValueError) as error:
        raise InputError(
            f"Cannot open tfds:{name}: {error}\nA copy prepared in another format than "
            "array_record cannot be read; choose another folder with --data-dir."
        ) from None


def _feature_keys(tfds: ModuleType, builder: Any) -> tuple[Sequence[str], str]:
    if builder.name == "smallnorb":
        return ("image", "image2"), "label_category"
    features = builder.info.features
    for image, label in (builder.info.supervised_keys or ("", ""))[:2], ("image", "label"):
        if (
            all(isinstance(key, str) and key in features for key in (image, label))
            and isinstance(features[image], tfds.features.Image)
            and isinstance(features[label], tfds.features.ClassLabel)
        ):
            return (image,), label
    raise InputError(f"tfds:{builder.name} is not a set of images with one class each.")


def _prepare(tfds: ModuleType, builder: Any, folder: Path | None) -> None:
    if importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"Preparing tfds:{builder.name} needs TensorFlow, once. Install it with "
            "`pip install tensorflow`, or name a folder with a prepared copy with --data-dir."
        )
    # Without a network TFDS retries for minutes, so look first.
    urls = {info.filename: url for url, info in (builder.url_infos or {}).items()}
    missing = [file for file in urls if folder is None or not (folder / file).exists()]
    if missing and not _is_reachable(urls[missing[0]]):
        raise OSError(
            f"Cannot reach {urls[missing[0]]} to download tfds:{builder.name}. Check the network, "
            f"or put these files in a folder and name it with --data-dir: {', '.join(missing[:8])}"
        )
    config = tfds.download.DownloadConfig(manual_dir=folder, try_download_gcs=False)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=config)
    except Exception as error:  # Each set's builder fails in its own ways.
        raise InputError(f"Could not prepare tfds:{builder.name}: {error}") from error


def _is_reachable(url: str) -> bool:
    try:
        request = urllib.request.Request(url, method="HEAD")
        urllib.request.urlopen(request, timeout=NETWORK_TIMEOUT).close()
    except urllib.error.HTTPError:
        pass  # The server answered; TFDS will report what it says.
    except OSError:
        return False
    return True
