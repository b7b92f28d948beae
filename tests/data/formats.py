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


def write_smallnorb(folder, count=180):
    """Flat stereo pairs whose brightness is their row, of two objects a class in many views."""
    folder.mkdir(exist_ok=True)
    rows = np.arange(count)
    pairs = np.broadcast_to(np.uint8([rows, 255 - rows]).T[..., None, None], (count, 2, 96, 96))
    for stem, objects in (("46789", (4, 9)), ("01235", (0, 5))):
        info = [np.take(objects, rows * 2 // count), rows % 9, 2 * (rows % 18), 0 * rows]
        arrays = {"dat": pairs, "cat": np.int32(rows % 5), "info": np.int32(info).T}
        split = "training" if stem == "46789" else "testing"
        for kind, array in arrays.items():
            magic = 507333717 if array.dtype == np.uint8 else 507333716
            header = np.array([magic, array.ndim, *array.shape, *[1] * (3 - array.ndim)], "<i4")
            path = folder / f"smallnorb-5x{stem}x9x18x6x2x96x96-{split}-{kind}.mat.gz"
            path.write_bytes(gzip.compress(header.tobytes() + array.tobytes()))
    return folder
