"""The bundled digits, and MNIST and Fashion-MNIST with their checksums."""

import hashlib
import importlib.resources
from pathlib import Path
from typing import NamedTuple

from capsjax._errors import InputError
from capsjax._files import cache_folder
from capsjax.data._listing import Listing, split_name
from capsjax.data._options import Options
from capsjax.data._sources._array_files import read_array_file
from capsjax.data._sources._arrays import read_objects
from capsjax.data._sources._idx import find_idx_files, parse_idx, unpack

NETWORK_TIMEOUT = 5  # Seconds.


class _Published(NamedTuple):
    url: str
    class_names: str
    files: dict[str, tuple[str, str]]  # The SHA-256 of each, as published and unpacked.


PUBLISHED = {
    "mnist": _Published(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "0,1,2,3,4,5,6,7,8,9",
        {
            "t10k-images-idx3-ubyte": (
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
                "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            ),
            "t10k-labels-idx1-ubyte": (
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
                "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
            ),
            "train-images-idx3-ubyte": (
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
                "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            ),
            "train-labels-idx1-ubyte": (
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
                "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            ),
        },
    ),
    "fashion_mnist": _Published(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
        {
            "t10k-images-idx3-ubyte": (
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
                "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            ),
            "t10k-labels-idx1-ubyte": (
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
                "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
            ),
            "train-images-idx3-ubyte": (
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
                "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            ),
            "train-labels-idx1-ubyte": (
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
                "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            ),
        },
    ),
}


def read_sample() -> Listing:
    """The digits that ship with the package."""
    resource = importlib.resources.files("capsjax.data") / "sample" / "mnist.npz"
    with importlib.resources.as_file(resource) as path:
        return read_array_file(path, Options()).replace(assumed={})


def read_published(name: str, folder: Path | None) -> Listing:
    """Read a published set from `folder`, or else from the cache, downloading what is missing."""
    published = PUBLISHED[name]
    local = None if folder is None else find_idx_files(folder)
    arrays = {}
    for file, (packed_hash, unpacked_hash) in published.files.items():
        prefix, role, *_ = file.split("-")
        key = (split_name(prefix) or prefix, role)
        if local is None:
            path = download(published.url, f"{file}.gz", packed_hash, cache_folder() / name)
        elif key in local:
            path = local[key]
        else:
            raise InputError(f"{folder} has no {file} or {file}.gz, which {name} needs.")
        # Repackaged copies differ in their gzip headers, so compare what is inside.
        raw = unpack(path)
        if hashlib.sha256(raw).hexdigest() != unpacked_hash:
            raise InputError(
                f"{path} is not the published {name} file: its checksum differs. For other data "
                f"in this format, use --data {path.parent}"
            )
        arrays[key] = parse_idx(raw, path)
    splits = {k: (arrays[k, "images"], arrays[k, "labels"]) for k in ("train", "test")}
    return read_objects(splits, Options(), published.class_names.split(",")).replace(assumed={})


def download(url: str, file: str, sha256: str, folder: Path) -> Path:
    """The path of a published file in `folder`, where it is put unless it is there and whole."""
    import pooch

    downloader = pooch.HTTPDownloader(timeout=NETWORK_TIMEOUT)
    try:
        return Path(pooch.retrieve(url + file, sha256, file, folder, downloader=downloader))
    except ValueError:
        cause = "its checksum is wrong"
    except OSError as error:
        cause = type(error).__name__
    raise OSError(
        f"Could not download {url}{file} ({cause}). Check the network, or put the set's files in "
        "a folder and name it with --data-dir."
    )
