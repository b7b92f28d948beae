"""A folder with one subfolder per class, with or without splits above them."""

from pathlib import Path

from capsjax.data._dataset import Examples, Found, split_name
from capsjax.data._images import ImageFiles, find_images, is_image_name, visible_entries
from capsjax.data._labels import class_name


def read_folder(root: Path) -> Found:
    """List the images of each split."""
    folders = [entry for entry in visible_entries(root) if entry.is_dir()]
    named = [(split_name(folder.name), folder) for folder in folders]
    # A folder named train that holds images itself is a class: the vehicle.
    if not any(name and _has_classes(folder) for name, folder in named):
        return Found({"train": _read_classes(root)})
    splits: dict[str, Examples] = {}
    for name, folder in named:
        if name is None or name in splits:
            raise ValueError(
                f"{root} holds splits, so {folder.name!r} does not belong there. "
                "Keep at most one each of train, val and test."
            )
        splits[name] = _read_classes(folder)
    return Found(splits)


def _has_classes(folder: Path) -> bool:
    entries = visible_entries(folder)
    return any(x.is_dir() for x in entries) and not any(is_image_name(x.name) for x in entries)


def _read_classes(root: Path) -> Examples:
    entries = visible_entries(root)
    if not (folders := [entry for entry in entries if entry.is_dir()]):
        raise ValueError(
            f"{root} has no subfolders. Put each class's images in a subfolder of its name, or "
            "give a CSV file of paths and labels."
        )
    if loose := [entry for entry in entries if entry.is_file() and is_image_name(entry.name)]:
        raise ValueError(
            f"The image {loose[0]} is in no class's folder. Move it into one, or away."
        )
    paths, labels = [], []
    for folder in folders:
        if not (images := list(find_images(folder))):
            raise ValueError(f"The class folder {folder} has no images. Fill it or remove it.")
        paths += images
        labels += [(class_name(folder.name, str(folder)),)] * len(images)
    return Examples(ImageFiles(paths), labels)
