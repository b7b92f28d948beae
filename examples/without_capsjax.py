"""What `capsjax predict` answers for a picture or an .npy file, from an ONNX export alone.

Usage: python without_capsjax.py model.onnx FILE. An array has the axes [*grid, channels].
"""

import itertools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def resized(image: np.ndarray, size: Sequence[int], box: Any = None) -> np.ndarray:
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image, -1, 0))
    return np.stack([x.resize(size[::-1], Image.Resampling.BILINEAR, box) for x in planes], -1)


def read(path: str, recipe: dict[str, Any]) -> np.ndarray:
    """The file's values, in the run's range and channels."""
    values = np.load(path) if path.endswith(".npy") else ImageOps.exif_transpose(Image.open(path))
    if recipe["is_cloud"]:
        return np.float32(values - values.mean(0))
    values = np.float32(values)
    if values.ndim == len(recipe["size"]):
        values = values[..., None]
    if recipe["is_array"] and recipe["scale_each"] and recipe["tiles"]:
        grid = tuple(range(values.ndim - 1))
        return (values - values.mean(grid)) / values.std(grid)
    if recipe["scale_each"] and not recipe["is_array"]:
        values = (values - values.min()) / np.ptp(values)
    elif recipe["pixel_range"]:
        black, white = recipe["pixel_range"]
        values = ((values - black) / (white - black)).clip(0, 1)
    if (values.shape[-1], recipe["channels"]) == (3, 1):
        values = values @ np.float32([[0.299], [0.587], [0.114]])
    return np.broadcast_to(values, (*values.shape[:-1], recipe["channels"]))


def fitted(values: np.ndarray, recipe: dict[str, Any]) -> np.ndarray:
    """One input of the network: a picture is resized, and a window or a tile is padded."""
    if recipe["is_cloud"] and len(values) > recipe["size"][0]:
        ranks = np.linspace(0, len(values) - 1, *recipe["size"], dtype=int)
        return values[np.square(values[:, :3]).sum(-1).argsort()[ranks]]
    lacks = np.subtract(recipe["size"], values.shape[:-1])
    if recipe["tiles"]:
        return np.pad(values, [*((0, x) for x in lacks), (0, 0)])
    if recipe["is_array"]:
        before = lacks // 2 if len(lacks) > 1 else [0]
        margins = [*zip(before, lacks - before, strict=True), (0, 0)]
        return np.pad(values, margins, constant_values=np.nan)
    if not recipe["pads"]:
        return resized(values, recipe["size"])
    side = max(values.shape[:2])
    lacks = side - np.array(values.shape[:2])
    values = np.pad(values, [*([(x + 1) // 2] * 2 for x in lacks), (0, 0)], "edge")
    top, left = lacks % 2 / 2
    return resized(values, recipe["size"], (left, top, left + side, top + side))


def places(grid: Sequence[int], size: Sequence[int], overlap: float) -> Iterator[tuple[slice, ...]]:
    """The windows or tiles that cover a grid."""
    axes = []
    for side, window in zip(grid, size, strict=True):
        room = max(side - window, 0)
        starts = np.linspace(0, room, 1 + math.ceil(room / (window * (1 - overlap))))
        axes.append([slice(round(x), round(x) + min(window, side)) for x in starts])
    return itertools.product(*axes)


def predict(model: str, path: str) -> np.ndarray:
    """Each class's score, each target's number, or each pixel's class id."""
    session = onnxruntime.InferenceSession(model)
    about = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    recipe, names = about["preprocessing"], [x.name for x in session.get_outputs()]
    values = read(path, recipe)
    grid, size = values.shape[:-1], recipe["size"]
    parts = [...]
    if recipe["tiles"] or recipe["windows"]:
        parts = list(places(grid, size, about["overlap"]))
    elif recipe["is_array"] and not recipe["is_cloud"]:
        starts = np.subtract(grid, size).clip(min=0) // 2
        parts = [tuple(map(slice, starts, starts + size))]
    output = next(name for name in ("values", "logits", "activations") if name in names)
    output = "activations" if about["mask_values"] else output
    inputs = (fitted(values[part], recipe)[None] for part in parts)
    scores = np.concatenate([session.run([output], {"images": x})[0] for x in inputs])

    if about["mask_values"] and not recipe["tiles"]:
        return resized(scores[0], grid).argmax(-1)
    if about["mask_values"]:
        weights = math.prod(np.ix_(*(np.sin(np.pi * (np.arange(x) + 0.5) / x) ** 2 for x in size)))
        sums = np.zeros((*grid, scores.shape[-1]))
        for part, tile in zip(parts, weights[..., None] * scores, strict=True):
            sums[part] += tile[*map(slice, grid)]
        return sums.argmax(-1)
    if output == "values":
        return scores.mean(0)
    is_event = scores.argmax(-1) != about["background"]
    scores = scores[is_event].max(0) if is_event.any() else scores.max(0)
    if output == "activations":
        return scores
    if about["multi_label"]:
        return 1 / (1 + np.exp(-scores))
    return np.exp(scores - np.logaddexp.reduce(scores))


if __name__ == "__main__":
    print(predict(*sys.argv[1:]))
