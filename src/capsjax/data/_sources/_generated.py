"""Data sets made from digits and a seed. Each image is drawn when it is asked for."""

import dataclasses
from collections.abc import Callable

import numpy as np
from PIL import Image

from capsjax.data._dataset import Dataset, Split, converted, with_metadata
from capsjax.data._labels import Labels
from capsjax.data._preprocessing import Preprocessing, fitted

# How many training images are made from each training digit.
_REPEATS = 10

_Maker = Callable[[Split, int, np.random.RandomState], Split]


def multimnist(digits: Dataset, seed: int) -> Dataset:
    """Two digits of different classes, each shifted up to 4 pixels on 36x36, added and clipped."""
    pairs = Labels(names=digits.class_names, multi_label=True, per_image=2)
    return with_metadata(_generate(digits, seed, 36, _overlaid, _overlaid), targets=pairs)


def affine_mnist(digits: Dataset, seed: int) -> Dataset:
    """Digits shifted on 40x40; for testing, also rotated, sheared and scaled."""
    return _generate(digits, seed, 40, _shifted, _distorted)


def resized(dataset: Dataset, preprocessing: Preprocessing) -> Dataset:
    """A generated set at another size."""

    def convert(images: np.ndarray) -> np.ndarray:
        flat = fitted(images.reshape(-1, *images.shape[-3:]), preprocessing)
        return flat.reshape(*images.shape[:-3], *flat.shape[1:])

    train, validation, test = (
        converted(x, convert) for x in (dataset.train, dataset.validation, dataset.test)
    )
    return dataclasses.replace(
        dataset, preprocessing=preprocessing, train=train, validation=validation, test=test
    )


def _generate(digits: Dataset, seed: int, side: int, make: _Maker, make_test: _Maker) -> Dataset:
    random = [np.random.RandomState([seed, k]) for k in range(3)]
    metadata = digits.metadata
    return Dataset(
        class_names=digits.class_names,
        preprocessing=dataclasses.replace(digits.preprocessing, size=(side, side)),
        train=make(digits.train, _REPEATS, random[0]),
        validation=make(digits.validation, 1, random[1]),
        test=make_test(digits.test, 1, random[2]),
        metadata=dataclasses.replace(
            metadata, fingerprint=f"{metadata.fingerprint}-{side}-{seed}", divide=None
        ),
    )


def _place(digits: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
    canvases = np.zeros((len(digits), side, side, 1), np.float32)
    for canvas, digit, (top, left) in zip(canvases, digits, corners, strict=True):
        canvas[top : top + 28, left : left + 28] = digit
    return canvases


def _overlaid(digits: Split, repeats: int, random: np.random.RandomState) -> Split:
    first = np.tile(np.arange(len(digits)), repeats)
    second = first.copy()
    while (same := digits.labels[first] == digits.labels[second]).any():
        second[same] = random.randint(len(digits), size=same.sum())
    pairs = np.stack([first, second], -1)
    pairs = np.take_along_axis(pairs, digits.labels[pairs].argsort(-1), -1)
    corners = random.randint(9, size=(len(pairs), 2, 2))

    def parts(indices: np.ndarray) -> np.ndarray:
        placed = _place(digits.images(pairs[indices].ravel()), corners[indices].reshape(-1, 2), 36)
        return placed.reshape(-1, 2, 36, 36, 1)

    labels = np.eye(10, dtype=np.uint8)[digits.labels[pairs]].max(1)
    return Split(labels, lambda indices: parts(indices).sum(1).clip(max=1), parts)


def _shifted(digits: Split, repeats: int, random: np.random.RandomState) -> Split:
    rows = np.tile(np.arange(len(digits)), repeats)
    corners = random.randint(13, size=(len(rows), 2))
    return Split(digits.labels[rows], lambda k: _place(digits.images(rows[k]), corners[k], 40))


def _distorted(digits: Split, repeats: int, random: np.random.RandomState) -> Split:
    rows = np.tile(np.arange(len(digits)), repeats)
    angles = np.radians(random.uniform(-20, 20, len(rows)))
    shears = random.uniform(-0.2, 0.2, len(rows))
    scales = random.uniform(0.8, 1.2, (len(rows), 2))
    centres = 20 + random.uniform(-6, 6, (len(rows), 2))

    def draw(k: int, digit: np.ndarray) -> np.ndarray:
        cos = np.cos(angles[k])
        sin = np.sin(angles[k])
        forward = (
            np.array([[cos, -sin], [sin, cos]]) @ [[1, shears[k]], [0, 1]] @ np.diag(scales[k])
        )
        back = np.linalg.inv(forward)
        coefficients = np.column_stack([back, 14 - back @ centres[k]]).ravel().tolist()
        image = Image.fromarray(digit[..., 0]).transform(
            (40, 40), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
        )
        return np.asarray(image)[..., None]

    return Split(digits.labels[rows], lambda k: np.stack([*map(draw, k, digits.images(rows[k]))]))
