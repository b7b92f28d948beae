"""Images and their masks, as two folders or patterns whose files share their names."""

import collections
import re
from pathlib import Path
from typing import Any

from capsjax._checks import InputError
from capsjax._text import listed
from capsjax.data._found import Examples, Found, split_within
from capsjax.data._images import ImageFiles, matching_images, normal_text
from capsjax.data._sources._paths import root_of

_MASK_WORD = "(masks?|gt|seg|segmentation|label|anno|annotation)"
_MARK = re.compile(rf"[_ .-]{_MASK_WORD}$|^{_MASK_WORD}[_ -]", re.IGNORECASE)


def _files(spec: Any) -> dict[Path, str]:
    """The images in a folder or matching a pattern, with the split that their folders name."""
    root, paths = root_of(spec), matching_images(Path(spec).expanduser())
    if not paths:
        raise InputError(
            f"There are no images in {spec}. Give a folder, or a pattern such as 'cells/*.png'."
        )
    folders = {path: path.relative_to(root).parts[:-1] for path in paths}
    return {path: next(filter(None, map(split_within, folders[path])), "train") for path in paths}


def read_pairs(images: Any, masks: Any) -> Found:
    """Pair each image with the mask of its stem, which may carry a mark such as `_mask`."""
    image_files, mask_files = _files(images), _files(masks)
    if shared := image_files.keys() & mask_files.keys():  # One folder may hold both.
        marked = {x for x in shared if _MARK.search(x.stem)}
        if not marked and len(shared) == len(image_files) == len(mask_files):
            raise InputError(
                f"{images} and {masks} are the same files. Tell them apart with patterns, such as "
                "'cells/*.bmp' and 'cells/*.png'."
            )
        if len(shared) == len(image_files):
            mask_files = {x: split for x, split in mask_files.items() if x not in shared - marked}
        image_files = {x: split for x, split in image_files.items() if x not in mask_files}
    by_stem = collections.defaultdict(list)
    for path in mask_files:
        for stem in {path.stem, _MARK.sub("", path.stem)}:
            by_stem[normal_text(stem)].append(path)

    pairs: dict[str, dict[Path, Path]] = collections.defaultdict(dict)
    owners: dict[Path, Path] = {}
    missing = []
    for image, split in image_files.items():
        found = by_stem.get(normal_text(image.stem), [])
        found = [x for x in found if mask_files[x] == split] or (
            [] if len(set(mask_files.values())) > 1 else found
        )
        if len(found) > 1:  # Of namesakes, the one whose folders are most like the image's.
            likeness = {x: len(set(x.parts[:-1]) & set(image.parts[:-1])) for x in found}
            found = [x for x in found if likeness[x] == max(likeness.values())]
        if len(found) > 1 or (found and owners.setdefault(found[0], image) != image):
            raise InputError(
                "Cannot tell which of "
                f"{listed([image, *filter(None, map(owners.get, found)), *found])} belong "
                "together. Give each pair a name of its own."
            )
        if found:
            pairs[split][image] = found[0]
        else:
            missing.append(image)
    notes = []
    if "train" in pairs and (bare := [x for x in missing if image_files[x] not in pairs]):
        notes.append(f"Left out {len(bare):,} images of a split with no masks: {listed(bare)}.")
        missing = [x for x in missing if image_files[x] in pairs]
    if missing:
        raise InputError(f"{masks} has no mask for {listed(missing)}. A mask has its image's name.")
    if spare := [x for x in mask_files if x not in owners]:
        notes.append(f"Left out {len(spare):,} masks that have no image: {listed(spare)}.")
    splits = {
        split: Examples(
            ImageFiles(list(x)), (), f"the images {images}", masks=ImageFiles(list(x.values()))
        )
        for split, x in pairs.items()
    }
    return Found(splits, notes=notes)
