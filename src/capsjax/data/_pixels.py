"""Checks a collection of images once, then serves them in batches."""

import collections
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from capsjax.data._images import MAX_PIXELS, ImageFiles
from capsjax.data._preprocessing import Preprocessing, conform, is_grey

# Images that have been decoded or resized are kept up to this many bytes; the rest stream.
_CACHE_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 24
_MAX_REPORTED = 10
_SAMPLE = 32
_KEPT_SIDE, _REDUCED_SIDE, _SHORTEST_SIDE = 64, 48, 20


def as_image_stack(images: Any, name: str) -> np.ndarray:
    """View an array as `[n, height, width, channels]`, wherever its channels are."""
    images = np.asanyarray(images)
    if images.dtype.kind not in "buif":
        raise ValueError(f"{name}: pixels must be numbers, but they are {images.dtype}.")
    if images.ndim not in (3, 4) or 0 in images.shape:
        raise ValueError(
            f"{name}: expected images of shape [n, height, width] or [n, height, width, channels] "
            f"with no empty axis, but received {images.shape}. Reshape them."
        )
    if images.ndim == 3:
        images = images[..., None]
    elif images.shape[1] < min(images.shape[2:]):
        images = np.moveaxis(images, 1, -1)
    elif images.shape[3] > 4 and images.shape[3] >= min(images.shape[1:3]):
        raise ValueError(
            f"{name}: cannot tell which axis of {images.shape} holds the channels. "
            "There must be fewer channels than rows and columns."
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise ValueError(f"{name}: images of {images.shape[1:3]} exceed {MAX_PIXELS} pixels.")
    return images


@dataclasses.dataclass
class Survey:
    """What one pass over some images found."""

    sizes: collections.Counter[tuple[int, ...]] = dataclasses.field(
        default_factory=collections.Counter
    )
    channels: set[int] = dataclasses.field(default_factory=set)
    highest: float = 0.0
    checksum: int = 0
    # Files, by index, at the size that they were expected to be wanted in.
    resized: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def white(self) -> float:
        """The value that stands for a white pixel."""
        return 1.0 if self.highest <= 1.001 else 255.0 if self.highest <= 255.5 else 65535.0


def survey(images: Any, name: str, size: Sequence[int] | None = None) -> Survey:
    """Read every image, and raise one error that names those that cannot be used.

    Files are also kept at `size`, so that they need not be decoded again.
    """
    found, problems = Survey(), []
    for start, block in _blocks(images, name):
        problem = str(block) if isinstance(block, ValueError) else _add(found, block, start, name)
        if problem:
            problems.append(problem)
            if len(problems) == _MAX_REPORTED or isinstance(images, np.ndarray):
                break
        elif isinstance(images, ImageFiles):  # Not the pixels, which depend on the decoder.
            found.checksum = zlib.crc32(images.paths[start].read_bytes(), found.checksum)
            if size is not None and len(found.resized) * 12 * size[0] * size[1] < _CACHE_BYTES:
                found.resized[start] = _resized(block, size)
        else:
            found.checksum = zlib.crc32(np.ascontiguousarray(block).data, found.checksum)
    if problems:
        raise ValueError("\n".join(problems))
    return found


def _resized(block: Any, size: Sequence[int]) -> np.ndarray:
    channels = 1 if is_grey(block) else 3
    return conform(block, Preprocessing(size=(size[0], size[1]), channels=channels)).copy()


def likely_size(images: Any) -> Sequence[int] | None:
    """The size that `choose_preprocessing` picks from a few of some files."""
    if not isinstance(images, ImageFiles):
        return None
    try:
        some = survey(ImageFiles(images.paths[:: len(images) // _SAMPLE + 1]), "")
    except ValueError:
        return None  # The survey of all of them will say so.
    return choose_preprocessing([some], None).size


def _blocks(images: Any, name: str) -> Iterator[tuple[int, np.ndarray | ValueError]]:
    if isinstance(images, np.ndarray):
        size = max(1, _BLOCK_BYTES // images[0].nbytes)
        yield from ((start, images[start : start + size]) for start in range(0, len(images), size))
        return

    def attempt(index: int) -> np.ndarray | ValueError:
        try:
            return _one(images, index, name)
        except ValueError as error:
            return error

    if not isinstance(images, ImageFiles):  # A user's own source need not be thread-safe.
        yield from ((index, attempt(index)) for index in range(len(images)))
        return
    indices, workers = iter(range(len(images))), 4
    with ThreadPoolExecutor(workers) as pool:
        while group := list(itertools.islice(indices, workers)):
            yield from zip(group, pool.map(attempt, group), strict=True)


def _one(images: Any, index: int, name: str) -> np.ndarray:
    image = np.asarray(images[index])[None]
    return image if isinstance(images, ImageFiles) else as_image_stack(image, f"{name}[{index}]")


def _add(found: Survey, block: np.ndarray, start: int, name: str) -> str | None:
    """Add a block of images to a survey, or say what is wrong with it."""
    lows, highs = block.min((1, 2, 3)), block.max((1, 2, 3))
    if (bad := ~(np.isfinite(lows) & np.isfinite(highs))).any():
        return f"{name}: image {start + bad.argmax()} has NaN or infinite pixels."
    limit = 65535 if block.dtype.kind in "ui" else 255.5
    if (bad := (lows < -0.001) | (highs.astype(np.float64) > limit)).any():
        k = bad.argmax()
        return (
            f"{name}: image {start + k} has pixels from {lows[k]:g} to {highs[k]:g}. Scale them "
            "to 0-1 or 0-255, or to 0-65535 as integers."
        )
    found.sizes[block.shape[1:3]] += len(block)
    found.highest = max(found.highest, float(highs.max()))
    if block.shape[-1] == 4 and (block[..., 3] == highs.max()).all():
        block = block[..., :3]  # An opaque alpha channel.
    found.channels.add(1 if block.shape[-1] == 3 and is_grey(block) else block.shape[-1])
    return None


def choose_preprocessing(surveys: Iterable[Survey], size: Sequence[int] | None) -> Preprocessing:
    """Keep colour if any image has it, and the commonest size unless that is large."""
    surveys = list(surveys)
    channels = set().union(*(found.channels for found in surveys))
    if len(channels) > 1 and not channels <= {1, 3, 4}:
        raise ValueError(f"The images have different numbers of channels: {sorted(channels)}.")
    if size is None:
        sizes: collections.Counter[tuple[int, ...]] = collections.Counter()
        for found in surveys:
            sizes.update(found.sizes)
        size = max(sizes, key=lambda size: (sizes[size], size))
        if (longest := max(size)) > _KEPT_SIDE:
            size = [max(_SHORTEST_SIDE, round(side * _REDUCED_SIDE / longest)) for side in size]
    height, width = size
    return Preprocessing(size=(height, width), channels=3 if len(channels) > 1 else max(channels))


class Reader:
    """Maps indices to preprocessed float32 images between 0 and 1."""

    def __init__(self, images: Any, found: Survey, preprocessing: Preprocessing) -> None:
        self._images, self._preprocessing = images, preprocessing
        self._white = np.float32(found.white)
        self._cache = {
            index: self._conform(image)[0]
            for index, image in found.resized.items()
            if image.shape[1:3] == preprocessing.size and image.shape[3] <= preprocessing.channels
        }

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        images = self._images
        if isinstance(images, np.ndarray) and images.shape[1:3] == self._preprocessing.size:
            return self._conform(images[indices])
        return np.stack([self._image(int(index)) for index in indices])

    def _conform(self, images: np.ndarray) -> np.ndarray:
        return conform(np.asarray(images, np.float32) / self._white, self._preprocessing)

    def _image(self, index: int) -> np.ndarray:
        if (image := self._cache.get(index)) is None:
            image = self._conform(_one(self._images, index, "images"))[0].copy()
            if len(self._cache) * image.nbytes < _CACHE_BYTES:
                self._cache[index] = image
        return image
