"""A folder with one subfolder per class, with or without splits above or within them."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._found import (
    ColumnError,
    Examples,
    Found,
    Options,
    split_name,
    split_within,
    words_of,
)
from capsjax.data._images import (
    ImageFiles,
    find_images,
    is_image_name,
    is_thumbnails,
    visible_entries,
)
from capsjax.data._labels import class_name
from capsjax.data._sources._outlines import refuse_mask_folders, refuse_outlines

_MASK_WORDS = frozenset(["mask", "masks", "gt", "groundtruth", "segmentation", "segmentations"])
_OUTLINES = re.compile("labels|annotations", re.IGNORECASE)
_MASK_ENDING = re.compile(r"[_ -](mask|gt|seg|segmentation)([_ -]?\d+)?$", re.IGNORECASE)


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in a folder."""
    entries = visible_entries(folder)
    for entry in entries:
        if entry.is_symlink() and not entry.exists():
            raise InputError(
                f"{entry} is a link to {entry.readlink()}, which is not there. Mend or remove it."
            )
    return [entry for entry in entries if entry.is_dir()]


def loose_images(folder: Path) -> list[Path]:
    """The images that lie directly in a folder."""
    return [x for x in visible_entries(folder) if is_image_name(x.name) and not x.is_dir()]


def read_folder(root: Path, options: Options) -> Found:
    """List the images of each split."""
    reading = _Reading(options)
    folders = reading.folders(root)
    refuse_mask_folders(root, folders)
    if not _are_splits(folders):
        reading.add_classes(root, None)
        return reading.found()
    named: dict[str, Path] = {}
    for folder in folders:
        if (name := split_within(folder.name)) and named.setdefault(name, folder) != folder:
            raise InputError(
                f"{root} has two {name} splits, {named[name].name!r} and {folder.name!r}. "
                "Keep at most one each of train, val and test."
            )
    for name in sorted(named, key=lambda name: name != "train"):
        folder = named[name]
        while (
            len(inner := subfolders(folder)) == 1
            and split_within(inner[0].name) == name
            and not reading.is_class(inner[0])
            and subfolders(inner[0])
        ):
            folder = inner[0]  # An archive has unpacked into a folder of its own name.
        is_bare = len(inner) < 2 and not any(map(reading.is_class, inner))
        if is_bare and name != "train" and "train" in named:
            reading.notes.append(
                f"Left out {folder}: its images are in no class's folder, so it is unlabelled."
            )
        else:
            reading.add_classes(folder, name)
    for folder in (x for x in folders if x not in named.values()):
        if any(map(reading.is_class, [folder, *subfolders(folder)])):
            raise InputError(
                f"{root} holds splits, so {folder.name!r} does not belong there. "
                "Keep at most one each of train, val and test."
            )
        reading.notes.append(f"Left out {folder}, which is no split and holds no class's folder.")
    reading.others += [x for x in visible_entries(root) if not x.is_dir()]
    return reading.found()


def _are_splits(folders: Sequence[Path]) -> bool:
    """A folder named train among other classes is the vehicle, and test_tube is a class too."""
    named = [x for x in folders if split_within(x.name)]
    nested = [x for x in named if subfolders(x)]
    if any(split_name(x.name) and not loose_images(x) for x in nested):
        return True
    kinds = {split_within(x.name) for x in named}
    is_whole = len(named) == len(folders) and len(kinds) == len(named) and "train" in kinds
    return is_whole or (len(kinds) > 1 and len(nested) > len(named) / 2 and "train" in kinds)


class _Reading:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.notes = list[str]()
        self.others: list[Path] = []
        self.examples: dict[str, list[tuple[Path, str]]] = collections.defaultdict(list)
        self.origins: dict[str, str] = {}
        self.classes: set[str] = set()
        if options.label_column not in (None, ("1",), ("2",)):
            raise ColumnError(
                "For folders, --label-column is the level of the folders that name the classes: "
                "1 or 2. To name a table's column, give the table as the data."
            )

    def is_class(self, folder: Path) -> bool:
        return class_name(folder.name, str(folder)) in self.classes

    def folders(self, root: Path) -> list[Path]:
        """The subfolders, without one that holds thumbnails of the others' images."""
        folders = subfolders(root)
        for folder in [x for x in folders if is_thumbnails(x)]:
            others = {path.stem for x in folders if x != folder for path in find_images(x)}
            own = {path.stem for path in find_images(folder)}
            if own in (others, set()) and folder.name.lower() != "thumbs":
                folders.remove(folder)
                self.others.append(folder)
        return folders

    def add_classes(self, root: Path, split: str | None) -> None:
        if not (folders := self.folders(root)):
            raise InputError(
                f"{root} has no subfolders. Put each class's images in a subfolder of its name, or "
                "give a CSV file of paths and labels."
            )
        if loose := loose_images(root):
            raise InputError(
                f"The image {loose[0]} is in no class's folder. Move it into one, or away."
            )
        self.others += [x for x in visible_entries(root) if not x.is_dir()]
        inner = {folder: subfolders(folder) for folder in folders}
        if self.options.label_column == ("2",):
            for folder in folders:
                if loose := loose_images(folder):
                    raise InputError(f"The image {loose[0]} is in no class's folder.")
                for each in inner[folder]:
                    self._add(each, each, split, f"the folders in {root}")
        elif not self._hold_splits(inner, split):
            self._check_alike(root, inner)
            for folder in folders:
                self._add(folder, folder, split, f"the folder {root}")
        else:
            for folder in folders:
                for each in inner[folder]:
                    self._add(each, folder, split_within(each.name), f"the folders {each.name!r}")

    def _hold_splits(self, inner: dict[Path, list[Path]], split: str | None) -> bool:
        are_named = all(x and all(split_within(y.name) for y in x) for x in inner.values())
        if are_named and split is None and any(map(loose_images, inner)):
            stray = next(path for folder in inner for path in loose_images(folder))
            raise InputError(
                f"The image {stray} is in no split's folder. Move it into one, or away."
            )
        return are_named and split is None

    def _check_alike(self, root: Path, inner: dict[Path, list[Path]]) -> None:
        if self.options.label_column:
            return
        if masks := [x for each in inner.values() for x in each if _is_masks(x)]:
            raise InputError(
                f"{masks[0]} seems to hold masks, which are not images to classify. Leave them out "
                "with --label-column 1, or learn them with --data IMAGES --masks MASKS."
            )
        names = {frozenset(x.name for x in each if not is_thumbnails(x)) for each in inner.values()}
        if len(inner) > 1 and len(names) == 1 and len(shared := sorted(names.pop())) > 1:
            raise InputError(
                f"Every folder in {root} holds the same subfolders, so the classes may be "
                f"{listed([x.name for x in inner])} or {listed(shared)}. Choose the first with "
                "--label-column 1, or the second with --label-column 2."
            )

    def _add(self, folder: Path, named_by: Path, split: str | None, origin: str) -> None:
        others: list[Path] = []
        images = list(find_images(folder, others))
        for link in (x for x in others if x.is_symlink() and not x.exists()):
            subfolders(link.parent)
        stems = {x.with_suffix("") for x in images}
        masks = {x for x in images if _is_mask(x, folder, stems)}
        images = [x for x in images if x not in masks]
        others = others + sorted(masks)
        if not images and _OUTLINES.fullmatch(folder.name):
            refuse_outlines(others)
        if not images:
            found = (
                f" It holds {listed([x.name for x in others])}; an image's name must end like one."
                if others
                else ""
            )
            raise InputError(
                f"The class folder {folder} has no images. Fill it or remove it.{found}"
            )
        name = class_name(named_by.name, str(named_by))
        self.classes.add(name)
        self.examples[split or "train"] += [(path, name) for path in images]
        self.origins[split or "train"] = origin
        self.others += others

    def found(self) -> Found:
        splits = {
            split: Examples(
                ImageFiles([x for x, _ in pairs]), [(x,) for _, x in pairs], self.origins[split]
            )
            for split, pairs in self.examples.items()
        }
        if self.others:
            self.notes.append(
                f"Left out {len(self.others):,} files that are not named like images, or are masks "
                f"or thumbnails: {listed(self.others)}."
            )
        return Found(splits, notes=self.notes)


def _is_masks(folder: Path) -> bool:
    words = words_of(folder.name)
    return "".join(words) in _MASK_WORDS or (len(words) > 1 and words[-1] == "masks")


def _is_mask(path: Path, class_folder: Path, stems: set[Path]) -> bool:
    plain = _MASK_ENDING.sub("", path.stem)
    if plain not in ("", path.stem) and path.with_name(plain) in stems:
        return True
    return path.parent != class_folder and _is_masks(path.parent)
