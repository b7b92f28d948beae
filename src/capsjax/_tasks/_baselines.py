"""The nearest neighbour and a linear model. Large splits are sampled, so they take seconds."""

import math
from collections.abc import Sequence

import numpy as np

from capsjax.data import Preprocessing, Split
from capsjax.data._dataset import whole_masks_of, windows_of
from capsjax.data._preprocessing import nearest, scaled_alone

NAMES = {
    "constant": "a constant",
    "nearest_neighbour": "the nearest neighbour",
    "linear": "a linear model",
}
_MOST_EXAMPLES, _LEAST_EXAMPLES, _MOST_VALUES_READ = 2000, 20, 50_000_000
_MOST_FEATURES = 2400
_MOST_MASKS, _PIXELS = 24, 20_000
_FRAME_SECONDS, _LONG_FRAME = 0.032, 256


def _sample(split: Split, recipe: Preprocessing) -> np.ndarray:
    """The rows of a split that the baselines use."""
    fitting = _MOST_VALUES_READ // (math.prod(recipe.size) * recipe.channels)
    return _some(len(split), min(_MOST_EXAMPLES, max(_LEAST_EXAMPLES, fitting)))


def _some(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.RandomState(0).permutation(count)[:most])


def _features(split: Split, rows: np.ndarray, recipe: Preprocessing) -> np.ndarray:
    """`[n, features]`: the values that the network gets, averaged over blocks if they are many."""
    parts = []
    if recipe.is_cloud:
        return np.stack([_proportions(split.images([row])[0]) for row in rows])
    if recipe.windows > 1:
        return np.stack([_mean_spectrum(split, row) for row in rows])
    for indices in np.array_split(rows, math.ceil(len(rows) / 32)):
        values = split.images(indices)
        values = np.nan_to_num(scaled_alone(values, recipe) if recipe.scale_each else values)
        if recipe.sample_rate:
            values = _spectrogram(values[..., 0], round(_FRAME_SECONDS * recipe.sample_rate))
        grid = values.shape[1:-1]
        block = math.ceil((values[0].size / _MOST_FEATURES) ** (1 / len(grid)))
        for axis, side in enumerate(grid if block > 1 else (), 1):
            values = np.add.reduceat(values, np.arange(0, side, block), axis)
        parts.append(values.reshape(len(values), -1))
    return np.concatenate(parts)


def _proportions(cloud: np.ndarray) -> np.ndarray:
    """What no rotation changes: how the points spread from their mean, and along each main axis."""
    points = cloud[~np.isnan(cloud[:, 0]), :3]
    along = points @ np.linalg.eigh(points.T @ points)[1]
    along *= np.where((along**3).sum(0) < 0, -1, 1)
    radii = np.linalg.norm(points, axis=-1, keepdims=True)
    quantiles = np.quantile(np.hstack([along, radii]), np.linspace(0, 1, 17), 0)
    return quantiles.ravel() / (radii.mean() or 1)


def _mean_spectrum(split: Split, row: int) -> np.ndarray:
    """A long signal's mean spectrum and level, since its steps line up with no other's."""
    windows = windows_of(split)
    signal = windows.loader.uncut(int(windows.rows[row])) if windows else split.images([row])[0]
    spectra = _spectrogram(np.nan_to_num(signal.T), _LONG_FRAME).mean(1)[..., 0]
    return np.append(spectra, np.nanmean(signal, 0))


def _spectrogram(samples: np.ndarray, frame: int) -> np.ndarray:
    samples = np.pad(samples, [(0, 0), (0, -samples.shape[1] % frame)])
    frames = samples.reshape(len(samples), -1, frame) * np.hanning(frame)
    return np.log(np.abs(np.fft.rfft(frames)) + 1e-3)[..., None].astype(np.float32)


def answers(
    train: Split, targets: np.ndarray, tested: Split, recipe: Preprocessing
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Some rows of `tested`, and each method's answers there. `targets` `[n, k]` are `train`'s."""
    known, rows = _sample(train, recipe), _sample(tested, recipe)
    features = _features(train, known, recipe)
    return rows, _fitted(features, targets[known], _features(tested, rows, recipe))


def _fitted(train: np.ndarray, targets: np.ndarray, tested: np.ndarray) -> dict[str, np.ndarray]:
    """The nearest neighbour's `targets`, and those of ridge regression.

    This needs NumPy alone, so that a run can end on a machine that has little more than JAX.
    """
    mean = train.mean(0)
    spread = float(np.sqrt(np.square(train - mean).sum(1).mean())) or 1.0
    train, tested = (train - mean) / spread, (tested - mean) / spread
    products = tested @ train.T
    neighbours = (np.square(train).sum(1) - 2 * products).argmin(1)
    # One eigendecomposition gives every penalty's fit, and its leave-one-out errors.
    values, vectors = np.linalg.eigh(train @ train.T + 1)  # The 1 stands for an intercept.
    projected = vectors.T @ (targets - targets.mean(0))
    fits = []
    for penalty in np.logspace(-3, 2, 6).tolist():
        weights = vectors @ (projected / (values + penalty)[:, None])
        errors = weights / (np.square(vectors) @ (1 / (values + penalty)))[:, None]
        fits.append((np.square(errors).mean(), weights))
    _, weights = min(fits, key=lambda fit: fit[0])
    return {
        "nearest_neighbour": targets[neighbours],
        "linear": (products + 1) @ weights + targets.mean(0),
    }


def pixels(split: Split, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Some pixels' own values `[n, channels]`, and their class ids. None of them is ignored."""
    masks = whole_masks_of(split)
    loader = masks.crops.loader
    rows = masks.rows[_some(len(split), _MOST_MASKS)].tolist()
    random = np.random.RandomState(0)
    values, ids = [], []
    for row in rows:
        whole, extents = loader.whole(row)
        mask = nearest(masks.crops.mask(row), whole.shape[1:-1]).ravel()
        places = random.randint(len(mask), size=_PIXELS // len(rows))
        part = whole.reshape(-1, 1, whole.shape[-1])[places]
        values.append(loader.finished(part, extents, part.shape[:2])[:, 0])
        ids.append(mask[places])
    is_known = np.concatenate(ids) < classes
    return np.nan_to_num(np.concatenate(values))[is_known], np.concatenate(ids)[is_known]


def pixel_answers(train: np.ndarray, ids: np.ndarray, tested: np.ndarray) -> dict[str, np.ndarray]:
    """The class ids of the nearest neighbour, and those of logistic regression."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier

    if len(np.unique(ids)) < 2 or not len(tested):
        return {name: np.full(len(tested), ids.max(initial=0)) for name in [*NAMES][1:]}
    mean, spread = train.mean(0), train.std(0) + 1e-12
    models: Sequence = (KNeighborsClassifier(1), LogisticRegression(max_iter=300, tol=1e-3))
    return {
        name: model.fit((train - mean) / spread, ids).predict((tested - mean) / spread)
        for name, model in zip([*NAMES][1:], models, strict=True)
    }
