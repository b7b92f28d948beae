"""One pass over a split, which checks every example and notes what the recipe depends on."""

import dataclasses
import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capsjax._files import read_bytes
from capsjax.data._decoder import FileDecoder, each_checked, threads_for
from capsjax.data._listing import Example
from capsjax.data._loader import CACHE_BYTES, Decoded, check_fit, decode, shared_array
from capsjax.data._preprocessing import Extent, Preprocessing, is_grey, without_padding

_EXACT_FORMATS = (b"\x89PNG", b"BM")  # Their values depend on no decoder.
_BLOCK_BYTES = 1 << 24  # Of an array, at a time.


@dataclasses.dataclass
class Survey:
    """The statistics and digests of a split's examples.

    Attributes:
        identities: A digest of each example's values, or of its files if a decoder has a part.
        digests: A digest of each one's values, which a copy that is saved differently shares.
        checksum: Of all the files or values.
        channels: The numbers of channels that the examples need.
        gaps: How many examples have NaN values.
        decoded: The first examples that are files, so that they need not be decoded again.
    """

    extents: list[Extent] = dataclasses.field(default_factory=list)
    identities: list[str] = dataclasses.field(default_factory=list)
    digests: list[str] = dataclasses.field(default_factory=list)
    checksum: int = 0
    channels: set[int] = dataclasses.field(default_factory=set)
    gaps: int = 0
    decoded: list[Decoded] = dataclasses.field(default_factory=list)


class _Block(NamedTuple):
    decoded: Decoded
    digests: list[str]
    content: bytes | None  # Of its files.
    channels: int
    gaps: int


def survey(
    examples: Sequence[Example], recipe: Preprocessing, decoder: FileDecoder, title: str | None
) -> Survey:
    """Check the examples' sizes, and then read them all. The recipe's range has no part yet."""
    array = shared_array(examples)
    check_fit(examples if array is None else examples[:1], recipe)
    step = 1 if array is None else max(1, _BLOCK_BYTES // array[0].nbytes)
    blocks = [examples[start : start + step] for start in range(0, len(examples), step)]
    threads = threads_for(examples)

    found = Survey()
    room = CACHE_BYTES
    for block in each_checked(lambda x: _read(x, recipe, decoder), blocks, title, threads):
        values = block.decoded.values
        found.extents += block.decoded.extents
        found.digests += block.digests
        if block.content is None or block.content.startswith(_EXACT_FORMATS):
            found.identities += block.digests
        else:
            found.identities.append(digest_of(block.content))
        found.checksum = zlib.crc32(block.content or values.data, found.checksum)
        found.channels.add(block.channels)
        found.gaps += block.gaps
        room -= values.nbytes
        if examples[0].files and room > 0 and not recipe.tiles:
            found.decoded.append(block.decoded)
    return found


def _read(examples: Sequence[Example], recipe: Preprocessing, decoder: FileDecoder) -> _Block:
    values, decoded = decode(examples, recipe, decoder)
    content = None
    if examples[0].item is None:
        content = b"".join(read_bytes(_values_file(path)) for path in examples[0].files)
    digests = [digest_of(without_padding(x).data) for x in values]
    if recipe.is_array:
        gaps = np.isnan(values).reshape(len(values), -1).any(1).sum()
        return _Block(decoded, digests, content, values.shape[-1], int(gaps))
    return _Block(decoded, digests, content, _channels_needed(values), 0)


def _values_file(path: Path) -> Path:
    """The file that holds the values. Analyze keeps its header apart, and scans often share one."""
    return path.with_suffix(".img") if path.suffix == ".hdr" else path


def digest_of(content: bytes | memoryview) -> str:
    """A short digest of a file's bytes or of an array's values."""
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def _channels_needed(pixels: np.ndarray) -> int:
    """The channels that pixels need: none for a full opacity, and one for colours that are grey."""
    if pixels.shape[-1] in (2, 4) and pixels[..., -1].min() in (255, 65535):
        pixels = pixels[..., :-1]
    return 1 if pixels.shape[-1] == 3 and is_grey(pixels) else pixels.shape[-1]
