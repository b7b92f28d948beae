"""Images and their masks, as two folders or patterns whose files share parts of their names."""

import collections
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._found import Examples, Found, split_within
from capsjax.data._images import (
    ImageFiles,
    MaskFiles,
    kind_of_file,
    matching_images,
    stem_of,
    upright_size,
)
from capsjax.data._scans import nifti_sides
from capsjax.data._sources._names import MARK, candidates
from capsjax.data._sources._outlines import MASK_FOLDER, refuse_outlines
from capsjax.data._sources._paths import root_of

Files = dict[Path, str]  # Each with the split that its folders name.


def read_pairs(images: Any, masks: Any, unmasked: str | None = None) -> Found:
    """Pair each image with the masks that its name suggests."""
    image_files, mask_files = _told_apart(_files(images), _files(masks), images, masks)
    pairs: dict[str, dict[Path, tuple[Path, ...]]] = collections.defaultdict(dict)
    owners: dict[Path, Path] = {}
    has_splits = len(set(mask_files.values())) > 1
    for image, named in candidates(image_files, mask_files).items():
        split = image_files[image]
        named = [x for x in named if mask_files[x] == split] or ([] if has_splits else named)
        found = _nearest(image, named)
        if len({re.sub(r"[\d_ .-]", "", stem_of(x)) for x in found}) > 1:
            raise InputError(
                f"{image} has masks of several kinds: {listed(found)}. Choose one, as in: "
                f"{_command(images, _pattern(masks, _last_word(found[-1])))}"
            )
        are_namesakes = len({*map(stem_of, found)}) < len(found)
        for mask in found:
            if owners.setdefault(mask, image) != image or are_namesakes:
                files = list(dict.fromkeys([owners[mask], image, *found]))
                patterns = _pattern(images, owners[mask].suffix), _pattern(masks, mask.suffix)
                raise InputError(
                    f"Cannot tell which of {listed(files)} belong together. Give each pair a name "
                    f"of its own, or choose by patterns, as in: {_command(*patterns)}"
                )
        if unmasked == "skip" and any(_sides(x) != _sides(image) for x in found):
            found = []
        pairs[split][image] = tuple(sorted(found, key=lambda x: (len(stem_of(x)), x)))

    notes = []
    if any(pairs.get("train", {}).values()):
        for split in [name for name, x in pairs.items() if not any(x.values())]:
            bare = list(pairs.pop(split))
            notes.append(f"Left out {len(bare):,} images of a split with no masks: {listed(bare)}.")
    missing = [image for x in pairs.values() for image, found in x.items() if not found]
    if missing and not (unmasked and owners):
        raise InputError(_way_forward(images, masks, missing, list(owners.values())))
    if missing:
        action = "left out" if unmasked == "skip" else "all background"
        notes.append(f"Images with no mask of their size are {action}: {listed(missing)}.")
    if spare := [x for x in mask_files if x not in owners]:
        notes.append(f"Masks with no image are left out: {listed(spare)}.")
    if united := [image for x in pairs.values() for image, found in x.items() if len(found) > 1]:
        notes.append(f"An image's several masks are united: {listed(united)}.")
    splits = {}
    for split, x in pairs.items():
        kept = {image: found for image, found in x.items() if found or unmasked != "skip"}
        splits[split] = Examples(
            ImageFiles(list(kept)), (), f"the images {images}", masks=MaskFiles(list(kept.values()))
        )
    return Found(splits, notes=notes)


def _sides(path: Path) -> tuple[int, ...] | None:
    return nifti_sides(path) if kind_of_file(path.name) == "volume" else upright_size(path)


def _files(spec: Any) -> Files:
    path = Path(spec).expanduser()
    others = list[Path]()
    root = root_of(spec)
    paths = matching_images(path, others)
    if not paths:
        refuse_outlines([path] if path.is_file() else others)
        raise InputError(
            f"There are no images in {spec}. Give a folder, or a pattern such as 'cells/*.png'."
        )

    def split_of(file: Path) -> str:
        folders = file.relative_to(root).parts[:-1]
        named = (split_within(x) or split_within(MASK_FOLDER.sub("", x)) for x in folders)
        return next(filter(None, named), "train")

    return {file: split_of(file) for file in paths}


def _told_apart(
    image_files: Files, mask_files: Files, images: Any, masks: Any
) -> tuple[Files, Files]:
    """One folder may hold both. Its masks then have a mark, or lie in folders named like masks."""
    shared = image_files.keys() & mask_files.keys()
    root = root_of(masks)
    marked = {x for x in shared if MARK.search(stem_of(x))}
    marked = marked or {
        x for x in shared if any(map(MASK_FOLDER.search, x.relative_to(root).parts[:-1]))
    }
    if not marked and len(shared) == len(image_files) == len(mask_files):
        endings = sorted({x.suffix for x in shared}, key=lambda ending: ending.lower() == ".png")
        example = endings if len(endings) == 2 else ["_image.png", "_truth.png"]
        raise InputError(
            f"{images} and {masks} are the same files. Tell them apart with patterns, as in: "
            f"{_command(_pattern(images, example[0]), _pattern(masks, example[1]))}"
        )
    if len(shared) == len(image_files):
        mask_files = {x: split for x, split in mask_files.items() if x not in shared or x in marked}
    return {x: split for x, split in image_files.items() if x not in mask_files}, mask_files


def _nearest(image: Path, masks: Sequence[Path]) -> list[Path]:
    """Of namesakes, those whose folders are most like the image's."""
    likeness = {x: len(set(x.parts[:-1]) & set(image.parts[:-1])) for x in masks}
    return [x for x in masks if likeness[x] == max(likeness.values())]


def _way_forward(images: Any, masks: Any, missing: Sequence[Path], paired: Sequence[Path]) -> str:
    text = f"{masks} has no mask for {listed(missing)}."
    if not paired:
        return f"{text} Rename the files so that a mask shares a word or a number with its image."
    for ending in (paired[0].suffix, _last_word(paired[0])):
        kept = {x for x in (*paired, *missing) if x.name.endswith(ending)}
        if kept == set(paired):
            command = _command(_pattern(images, ending), masks)
            return f"{text} If those are no images to learn from, use: {command}"
    return (
        f"{text} To leave those out, use: {_command(images, masks)} --unmasked skip\n"
        "If they show nothing but background, use --unmasked background."
    )


def _last_word(path: Path) -> str:
    return re.findall(r"[_ .-]?[^_ .-]*$", stem_of(path))[0] + path.name.removeprefix(stem_of(path))


def _pattern(spec: Any, ending: str) -> str:
    return f"{root_of(spec)}/**/*{ending}"


def _command(images: Any, masks: Any) -> str:
    return f"--data {shlex.quote(str(images))} --masks {shlex.quote(str(masks))}"
