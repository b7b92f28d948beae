import gzip

import numpy as np


def write_idx(folder, splits, ending=".gz"):
    folder.mkdir(exist_ok=True)
    for prefix, arrays in splits.items():
        for role, array in zip(("images-idx3", "labels-idx1"), arrays, strict=True):
            raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            raw += array.astype(np.uint8).tobytes()
            packed = gzip.compress(raw) if ending else raw
            (folder / f"{prefix}-{role}-ubyte{ending}").write_bytes(packed)
    return folder


def everything(split):
    return split.images(range(len(split)))


def assert_same(actual, expected, names=None):
    assert actual.class_names == (names or expected.class_names)
    assert actual.preprocessing == expected.preprocessing
    for name in ("train", "validation", "test"):
        x, y = getattr(actual, name), getattr(expected, name)
        np.testing.assert_array_equal(x.labels, y.labels)
        np.testing.assert_allclose(everything(x), everything(y), atol=1e-6)
