"""Masks as class ids, and class ids as masks in the values that they came in.

A mask's *value* is a grey level, a palette index, or a colour as the number 0xRRGGBB.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from capsjax._checks import InputError
from capsjax._text import listed
from capsjax.data._found import Examples, Found, Options
from capsjax.data._images import ImageFiles, opened, read_bytes, upright, upright_size
from capsjax.data._pixels import as_image_stack, in_threads
from capsjax.data._preprocessing import is_grey
from capsjax.data._targets import Encoded, Targets

_MAX_CLASSES = 256
_GREY, _COLOUR = 0x010101, 1 << 32  # A colour's value carries the second as a mark.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Masks(Targets):
    """Class ids `[n, height, width]`. Class 0 is the background."""

    task: Literal["segmentation"] = "segmentation"
    values: tuple[int, ...]
    palette: tuple[int, ...] | None = None

    sides = (256, 256)

    @classmethod
    def learn(cls, found: Found, size: Sequence[int], options: Options) -> tuple[Self, Encoded]:
        encoded, known = read_masks(found, size, None, options.progress)
        fields: Any = {name: x and tuple(x) for name, x in known.items()}
        return cls(**fields), encoded

    def encode(self, found: Found, size: Sequence[int], options: Options) -> Encoded:
        if not found.has_masks:
            raise InputError("This run segments images. Name the data's masks with --masks.")
        return read_masks(found, size, dataclasses.asdict(self), options.progress)[0]

    def strata(self, labels: np.ndarray, options: Options) -> np.ndarray:
        return np.zeros(len(labels), int)

    def counts(self, labels: np.ndarray) -> np.ndarray:
        each = (np.bincount(mask.ravel(), minlength=len(self.names)) for mask in labels)
        return sum(each, np.zeros(len(self.names), int))

    def cells(self, labels: np.ndarray) -> list[str]:
        return [f"{count / max(labels.size, 1):.1%}" for count in self.counts(labels)]

    def summary(self) -> str:
        return "a mask per image; the first class is the background"

    def picture(self, ids: np.ndarray) -> Image.Image:
        """Class ids `[height, width]` as a picture in the training masks' own values."""
        values = np.array(self.values)
        if values.max() >= _COLOUR:
            return Image.fromarray(_colours(values)[ids])
        image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[ids])
        if self.palette:
            image.putpalette(self.palette)
        return image


def read_masks(
    found: Found, size: Sequence[int], known: dict[str, Any] | None, progress: bool
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Each split's class ids `[n, *size]`, and what the ids stand for, unless that is `known`."""
    files = [p for x in found.splits.values() for p in getattr(x.masks, "paths", ())]
    palette, is_lossy = _formats(files)
    if known is not None and known["palette"] is None:
        palette = None
    small: dict[str, list[np.ndarray]] = {}
    counts = collections.Counter[int]()
    for name, x in found.splits.items():

        def read(k: int, x: Examples = x) -> tuple[np.ndarray, dict[int, int]]:
            values = _values(x, k, palette is not None)
            levels, pixels = np.unique(values, return_counts=True)
            return _nearest(values, size), dict(zip(levels.tolist(), pixels.tolist(), strict=True))

        small[name] = []
        shown_as = f"Reading the {name} masks" if progress and files else None
        for result in (
            in_threads(read, len(x.masks), shown_as) if files else map(read, range(len(x.masks)))
        ):
            if isinstance(result, InputError):
                raise result
            small[name].append(result[0].astype(np.min_scalar_type(result[0].max())))
            counts.update(result[1])

    is_noisy = palette is None and _is_noisy_binary(counts, is_lossy)
    if is_lossy and not is_noisy:
        raise InputError(
            "The masks are JPEG files that are not black and white, so their classes cannot be "
            "told from their noise. Save them as PNG."
        )
    values = [0, 255] if is_noisy else sorted(counts)
    if known is None:
        if not 2 <= len(values) <= _MAX_CLASSES:
            raise InputError(
                f"The masks must hold 2 to {_MAX_CLASSES} values, but hold {len(values):,}: "
                f"{listed(_names(values))}. Were they resized with blending?"
            )
        known = {"names": _names(values), "values": values, "palette": palette}
    elif unknown := sorted(set(values) - set(known["values"])):
        raise InputError(
            f"The masks hold the values {listed(_names(unknown))}, which the run does not know. "
            f"Its classes are {listed(known['names'])}."
        )

    def ids(mask: np.ndarray) -> np.ndarray:
        mask = 255 * (_brightness(mask) > 127) if is_noisy else mask
        return np.searchsorted(known["values"], mask).astype(np.uint8)

    return {name: np.stack([*map(ids, masks)]) for name, masks in small.items()}, known


def _formats(files: Sequence[Any]) -> tuple[list[int] | None, bool]:
    """The palette, if all the files share one that tells no grey levels; and if any is a JPEG."""
    palettes, is_lossy = [], False
    for path in files:
        with opened(path, path) as image:
            palettes.append(image.getpalette() if image.mode == "P" else None)
            is_lossy |= image.format in ("JPEG", "MPO")
    longest = max(palettes, key=lambda x: len(x or ()), default=None)
    is_shared = longest and all(x and x == longest[: len(x)] for x in palettes)
    return longest if is_shared else None, is_lossy


def _values(examples: Examples, index: int, is_indexed: bool) -> np.ndarray:
    name: Any
    if isinstance(examples.masks, ImageFiles):
        name, image_name = examples.masks.paths[index], examples.images.paths[index]
        with opened(read_bytes(name), name) as image:
            is_plain = is_indexed or image.mode in ("L", "F") or image.mode.startswith("I")
            mask = np.asarray(image if is_plain else image.convert("RGBA"))
            mask = upright(image, np.atleast_3d(mask))
        if mask.shape[-1] == 4:  # What is transparent is background.
            is_cut_out = np.ptp(mask[..., 3]) > 0 and not mask[..., :3].any()
            mask = mask[..., 3:] if is_cut_out else mask[..., :3] * (mask[..., 3:] > 127)
        size = upright_size(image_name)
    else:
        name, image_name = f"mask {index}", f"image {index}"
        mask = as_image_stack(np.asarray(examples.masks[index])[None], name)[0]
        size = as_image_stack(np.asarray(examples.images[index])[None], image_name).shape[1:3]
    if mask.shape[:2] != size:
        raise InputError(
            f"The size of {name} is {mask.shape[:2]}, but that of {image_name} is {size}."
        )
    if not (mask.min() >= 0 and mask.max() < 1 << 24 and (mask % 1 == 0).all()):
        raise InputError(f"{name} must hold whole numbers from 0 up: class ids, levels or colours.")
    mask = mask.astype(np.int64)
    if mask.shape[-1] > 1 and mask.max() == 1 and (mask.sum(-1) == 1).all():
        return mask.argmax(-1)  # One channel for each class.
    if is_grey(mask):
        return mask[..., 0]
    if mask.shape[-1] != 3 or mask.max() > 255:
        raise InputError(f"{name} has {mask.shape[-1]} channels that are neither RGB nor one-hot.")
    packed = mask @ [1 << 16, 1 << 8, 1]
    return np.where(packed == mask[..., 0] * _GREY, mask[..., 0], packed + _COLOUR)


def _colours(values: Any) -> np.ndarray:
    values = np.asarray(values, np.int64)
    packed = np.where(values >= _COLOUR, values, np.minimum(values, 255) * _GREY)
    return (packed[..., None] >> [16, 8, 0] & 255).astype(np.uint8)


def _brightness(values: Any) -> np.ndarray:
    return _colours(values).mean(-1)


def _is_noisy_binary(counts: Mapping[int, int], is_lossy: bool) -> bool:
    """Whether the values are black and white with a JPEG's ringing, even if saved again as PNG."""
    levels, pixels = _brightness(list(counts)), np.array(list(counts.values()))
    is_between = (levels > 40) & (levels < 215)
    nearly_white = ((levels >= 215) & (levels < 255)).sum()
    # A third class would be a level of its own, and far commoner than a blurred edge's.
    is_binary = pixels[is_between].max(initial=0) < 0.02 * pixels[levels >= 215].sum()
    return bool(
        is_binary
        and pixels[is_between].sum() < 0.05 * pixels.sum()
        and (is_lossy or nearly_white >= 3)
    )


def _names(values: Sequence[int]) -> list[str]:
    if max(values) < _COLOUR:
        return [*map(str, values)]
    return [f"#{bytes(colour).hex()}" for colour in _colours(values)]


def _nearest(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    rows, columns = (
        (2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip(size, mask.shape, strict=True)
    )
    return mask[rows][:, columns]
