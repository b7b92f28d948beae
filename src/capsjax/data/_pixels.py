"""Checks a collection of images once, then serves them in batches."""

import collections
import dataclasses
import hashlib
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from capsjax._errors import InputError
from capsjax.data._grids import Grids
from capsjax.data._images import MAX_PIXELS, ImageFiles, decode, read_bytes, upright_size
from capsjax.data._preprocessing import Preprocessing, conform, is_grey, resize
from capsjax.data._scale import Extent, kind_of, range_of

# Images that have been decoded or resized are kept up to this many bytes; the rest stream.
_CACHE_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 24
_MAX_REPORTED = 10
_WORKERS = 4


def as_image_stack(images: Any, name: str) -> np.ndarray:
    """View an array as `[n, height, width, channels]`, wherever its channels are."""
    images = np.asanyarray(images)
    if images.dtype.kind not in "buif":
        raise InputError(f"{name}: pixels must be numbers, but they are {images.dtype}.")
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1] > 1:
        images = images.reshape(len(images), side, side)
    if images.ndim not in (3, 4) or 0 in images.shape:
        raise InputError(
            f"{name}: expected images of shape [n, height, width], [n, height, width, channels] "
            f"or [n, side * side] with no empty axis, but received {images.shape}. Reshape them."
        )
    if images.ndim == 3:
        images = images[..., None]
    elif images.shape[1] < min(images.shape[2:]):
        images = np.moveaxis(images, 1, -1)
    elif images.shape[3] > 4 and images.shape[3] >= min(images.shape[1:3]):
        raise InputError(
            f"{name}: cannot tell which axis of {images.shape} holds the channels. "
            "There must be fewer channels than rows and columns."
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise InputError(f"{name}: images of {images.shape[1:3]} exceed {MAX_PIXELS} pixels.")
    return images


class _Block(NamedTuple):
    """Some images as they are stored, `[n, height, width, channels]`; a file's is resized."""

    pixels: np.ndarray
    extents: list[Extent]
    digests: list[bytes]
    identities: list[bytes]
    content: Any  # What the checksum covers. Not a file's pixels, which depend on the decoder.
    size: tuple[int, ...]  # Before resizing.


@dataclasses.dataclass
class Survey:
    """What one pass over some images found."""

    sizes: collections.Counter[tuple[int, ...]] = dataclasses.field(
        default_factory=collections.Counter
    )
    channels: set[int] = dataclasses.field(default_factory=set)
    extents: list[Extent] = dataclasses.field(default_factory=list)
    digests: list[bytes] = dataclasses.field(default_factory=list)  # Equal for equal images.
    identities: list[bytes] = dataclasses.field(default_factory=list)  # Likewise, at any size.
    checksum: int = 0
    gaps: int = 0  # The arrays with NaN values.
    resized: list[np.ndarray] = dataclasses.field(default_factory=list)  # The first files.

    def by_kind(self) -> dict[str, Extent]:
        """The extent of all the images of each kind."""
        found: dict[str, Extent] = {}
        for x in self.extents:
            known = found.get(x.kind, x)
            found[x.kind] = Extent(x.kind, min(x.low, known.low), max(x.high, known.high))
        return found


def in_threads(function: Callable[[int], Any], count: int, shown_as: str | None) -> Iterator[Any]:
    """Map over `range(count)` in order, a few at a time. An `InputError` is yielded."""

    def attempt(index: int) -> Any:
        try:
            return function(index)
        except InputError as error:
            return error

    def results() -> Iterator[Any]:
        indices = iter(range(count))
        with ThreadPoolExecutor(_WORKERS) as pool:
            while group := list(itertools.islice(indices, 4 * _WORKERS)):
                yield from pool.map(attempt, group)

    console = Console(stderr=True)
    if shown_as is None or not console.is_terminal:
        return results()
    return iter(track(results(), shown_as, count, console=console, transient=True))


def survey(
    images: Any,
    name: str,
    size: Sequence[int] = (),
    *,
    reduce: bool = True,
    pads: bool = False,
    progress: bool = False,
) -> Survey:
    """Read every image, and raise one error that names those that cannot be used.

    Files are kept at `size`, so that they need not be decoded again.
    """
    found = Survey()
    problems = []
    blocks = None
    kept_bytes = 0
    is_files = isinstance(images, ImageFiles)
    if is_files:
        shown_as = f"Reading {name.lower()}" if progress else None
        blocks = in_threads(lambda k: _file(images, k, size, reduce, pads), len(images), shown_as)
    for block in blocks or _arrays(images, name):
        if isinstance(block, InputError):
            problems.append(str(block))
            if len(problems) == _MAX_REPORTED:
                break
            continue
        pixels = block.pixels
        found.checksum = zlib.crc32(block.content, found.checksum)
        found.extents += block.extents
        found.digests += block.digests
        found.identities += block.identities
        found.sizes[block.size] += len(pixels)
        if pixels.shape[-1] == 4 and (pixels[..., 3] == pixels.max()).all():
            pixels = pixels[..., :3]  # An opaque alpha channel.
        found.channels.add(1 if pixels.shape[-1] == 3 and is_grey(pixels) else pixels.shape[-1])
        kept_bytes += pixels.nbytes
        if is_files and kept_bytes < _CACHE_BYTES:
            found.resized.append(pixels)
    if problems:
        raise InputError("\n".join(problems))
    return found


def digest_of(image: np.ndarray) -> bytes:
    """What is equal for equal arrays."""
    return hashlib.blake2b(np.ascontiguousarray(image).data, digest_size=12).digest()


def _file(files: ImageFiles, index: int, size: Sequence[int], reduce: bool, pads: bool) -> _Block:
    path = files.paths[index]
    content = read_bytes(path)
    pixels, kind = decode(
        content, path, 2 * max(size) if reduce else None, by_pillow=files.by_pillow
    )
    pixels = pixels[None, ..., :1] if is_grey(pixels) else pixels[None]
    extent = Extent(kind, float(pixels.min()), float(pixels.max()))
    # A lossy file's pixels depend on its decoder and on the size asked for.
    digest = digest_of(pixels)
    is_exact = content.startswith((b"\x89PNG", b"BM"))
    identity = digest if is_exact else digest_of(np.frombuffer(content, np.uint8))
    own_size = pixels.shape[1:3]
    pixels = pixels if own_size == tuple(size) else resize(pixels, size, pads)
    return _Block(np.ascontiguousarray(pixels), [extent], [digest], [identity], content, own_size)


def _extents(pixels: np.ndarray) -> list[Extent]:
    lows, highs = (x.astype(float).tolist() for x in (pixels.min((1, 2, 3)), pixels.max((1, 2, 3))))
    return [*map(Extent, itertools.repeat(kind_of(pixels.dtype)), lows, highs)]


def _one(images: Any, index: int, name: str) -> np.ndarray:
    return as_image_stack(np.asarray(images[index])[None], f"{name}[{index}]")


def _arrays(images: Any, name: str) -> Iterable[_Block]:
    """On this thread alone, since a user's own source need not be thread-safe."""
    is_stack = isinstance(images, np.ndarray)
    size = max(1, _BLOCK_BYTES // images[0].nbytes) if is_stack else 1
    for start in range(0, len(images), size):
        pixels = images[start : start + size] if is_stack else _one(images, start, name)
        pixels = np.ascontiguousarray(pixels)
        extents = _extents(pixels)
        for k, extent in enumerate(extents, start):
            if not math.isfinite(extent.high - extent.low):
                raise InputError(f"{name}: image {k} has NaN or infinite pixels.")
        digests = [*map(digest_of, pixels)]
        yield _Block(pixels, extents, digests, digests, pixels.data, pixels.shape[1:3])


class Reader:
    """Maps indices to preprocessed float32 images between 0 and 1."""

    def __init__(self, images: Any, preprocessing: Preprocessing, found: Survey | None) -> None:
        self._images, self._preprocessing = images, preprocessing
        self._is_files = isinstance(images, ImageFiles)
        # Files as they are stored but at the right size, and arrays that have been resized.
        self._cache: dict[int, tuple[np.ndarray, Sequence[Extent]]] = {}
        self._resized: dict[int, np.ndarray] = {}
        self._room, self._peak = 0, 0.0
        if found is None:
            return
        if preprocessing.pixel_range is None and not self._is_files:
            # With no range, a split of arrays is scaled by its brightest pixel.
            self._peak = max(x.high for x in found.extents)
        self._cache = {k: (x, [found.extents[k]]) for k, x in enumerate(found.resized)}
        self._room = 0 if self._is_files else _CACHE_BYTES

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        images = self._images
        if isinstance(images, np.ndarray) and images.shape[1:3] == self._preprocessing.size:
            block = images[indices]
            return self._conform(block, _extents(block))
        return np.stack([self._image(int(index)) for index in indices])

    def _conform(self, pixels: np.ndarray, extents: Sequence[Extent]) -> np.ndarray:
        stored, peak = self._preprocessing, self._peak
        if stored.pixel_range is None and not peak and pixels.dtype == np.uint16:
            peak = 65535.0
        ranges = [
            range_of(x._replace(high=peak or x.high), stored, self._is_files) for x in extents
        ]
        black, white = np.array(ranges, np.float32).T.reshape(2, -1, 1, 1, 1)
        scaled = (np.asarray(pixels, np.float32) - black) / (white - black)
        return conform(scaled.clip(0, 1), stored)

    def _image(self, index: int) -> np.ndarray:
        if index in self._cache:
            return self._conform(*self._cache[index])[0]
        if self._is_files:
            size, reduce = self._preprocessing.size, self._preprocessing.pixel_range is not None
            return self._conform(
                *_file(self._images, index, size, reduce, self._preprocessing.pads)[:2]
            )[0]
        image = self._resized.get(index)
        if image is None:
            pixels = _one(self._images, index, "images")
            image = self._conform(pixels, _extents(pixels))[0]
            if len(self._resized) * image.nbytes < self._room:
                self._resized[index] = image
        return image


def as_stored(images: Any, index: int) -> tuple[np.ndarray, Extent]:
    """One example at its own size, `[*grid, channels]`."""
    if isinstance(images, Grids):
        return images[index], Extent("float", 0, 1)
    if not isinstance(images, ImageFiles):
        pixels = _one(images, index, "images")
        return pixels[0], _extents(pixels)[0]
    path = images.paths[index]
    pixels, kind = decode(read_bytes(path), path, by_pillow=images.by_pillow)
    return pixels, Extent(kind, float(pixels.min()), float(pixels.max()))


def size_of(images: Any, index: int) -> tuple[int, ...]:
    """One example's own sides."""
    size = upright_size(images.paths[index]) if isinstance(images, ImageFiles) else None
    return size or as_stored(images, index)[0].shape[:-1]
