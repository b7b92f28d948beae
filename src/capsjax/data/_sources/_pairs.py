"""Images and their masks, as two folders or patterns whose files share parts of their paths."""

import collections
import os
import re
import shlex
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path

from capsjax._errors import InputError
from capsjax._text import listed, normal_text
from capsjax.data._cells import ColumnError
from capsjax.data._groups import folder_attributes
from capsjax.data._listing import Example, Layout, Listing, Row, fold_within, split_within
from capsjax.data._options import Options
from capsjax.data._readers import ending_of, stem_of
from capsjax.data._sources._archives import root_of
from capsjax.data._sources._files import by_case, find_examples, left_out
from capsjax.data._sources._outlines import MASK_FOLDER, refuse_outlines

_MASK_WORD = "(masks?|gt|seg|segmentation|label|anno|annotation)"
_MARK = re.compile(rf"[_ .-]{_MASK_WORD}([_ -]?\d{{1,2}})?$|^{_MASK_WORD}([_ -]|$)", re.IGNORECASE)
_WORDS, _WORDS_AND_NUMBERS = re.compile(r"[^_ .-]+"), re.compile(r"\d+|[^\W\d_]+")

_Place = str | os.PathLike[str]  # A folder, or a pattern of files.
Files = dict[Path, tuple[str, ...]]  # Each with the names of its folders below the root.


def read_pairs(images: _Place, masks: _Place, options: Options) -> Listing:
    """Pair each image with the masks that its path suggests."""
    (image_files, others), (mask_files, more) = _files(images), _files(masks)
    image_files, mask_files = _told_apart(image_files, mask_files, images, masks)
    has_variables = any(ending_of(x.name) == ".mat" for x in mask_files)
    if options.names_columns or (options.label_column and not has_variables):
        raise ColumnError(f"{images} is not a table, so it has no columns to name.")
    has_own_names = {*map(_name, image_files)} <= {*map(_name, mask_files)}
    cases, modalities = by_case([] if has_own_names else list(image_files))
    cases = cases or {x: (x,) for x in image_files}
    folders = {case: image_files[files[0]] for case, files in cases.items()}
    pairs = _paired(folders, mask_files, options.label_pattern)
    _check_pairs(pairs, images, masks, bool(options.label_pattern))

    notes = left_out(list(dict.fromkeys(others + more)))
    masked = {_split(folders[case]) for case, found in pairs.items() if found}
    if "train" in masked and (bare := [x for x in pairs if _split(folders[x]) not in masked]):
        notes.append(f"Left out {len(bare):,} images of a split with no masks: {listed(bare)}.")
        pairs = {case: found for case, found in pairs.items() if _split(folders[case]) in masked}
    missing = [cases[case][0] for case, found in pairs.items() if not found]
    paired = [cases[case][0] for case, found in pairs.items() if found]
    if missing and not (options.unmasked and paired):
        raise InputError(_way_forward(images, masks, missing, paired))
    if missing:
        action = "left out" if options.unmasked == "skip" else "all background"
        notes.append(f"Images with no mask are {action}: {listed(missing)}.")
    used = {mask for found in pairs.values() for mask in found}
    if spare := [x for x in mask_files if x not in used]:
        notes.append(f"Masks with no image are left out: {listed(spare)}.")
    united = [cases[case][0] for case, found in pairs.items() if len(found) > 1]
    if united and not options.label_pattern:
        notes.append(f"An image's several masks are united: {listed(united)}.")
    rows = [
        Row(
            Example(cases[case]),
            split=_split(folders[case]),
            fold=next(filter(None, map(fold_within, folders[case])), None),
            attributes=folder_attributes([x for x in folders[case] if not split_within(x)]),
            mask=Example(tuple(sorted(found, key=lambda x: (len(stem_of(x)), x)))),
        )
        for case, found in pairs.items()
        if found or options.unmasked != "skip"
    ]
    origins = {row.split: f"the images {images}" for row in rows}
    return Listing(rows, origins, notes=notes, layout=Layout(modalities=modalities))


def _files(spec: _Place) -> tuple[Files, list[Path]]:
    root = root_of(spec)
    paths, others = find_examples(Path(spec).expanduser())
    if not paths or ending_of(paths[0].name) in (".txt", ".csv"):
        refuse_outlines(paths or others)
    if not paths:
        raise InputError(
            f"There are no images in {spec}. Give a folder, or a pattern such as 'cells/*.png'."
        )
    return {path: path.parts[len(root.parts) : -1] for path in paths}, others


def _split(folders: Sequence[str]) -> str:
    named = (split_within(x) or split_within(MASK_FOLDER.sub("", x)) for x in folders)
    return next(filter(None, named), "train")


def _name(path: Path) -> str:
    return _MARK.sub("", normal_text(stem_of(path)))


def _told_apart(
    images: Files, masks: Files, images_spec: _Place, spec: _Place
) -> tuple[Files, Files]:
    """One folder may hold both. Its masks then have a mark, or lie in folders named like masks."""
    shared = images.keys() & masks.keys()
    marked = {x for x in shared if _MARK.search(stem_of(x))}
    marked = marked or {x for x in shared if any(map(MASK_FOLDER.search, masks[x]))}
    if not marked and len(shared) == len(images) == len(masks):
        endings = sorted({x.suffix for x in shared}, key=lambda ending: ending.lower() == ".png")
        example = endings if len(endings) == 2 else ["_image.png", "_truth.png"]
        raise InputError(
            f"{images_spec} and {spec} are the same files. Tell them apart with patterns, as in: "
            f"{_command(_pattern(images_spec, example[0]), _pattern(spec, example[1]))}"
        )
    if len(shared) == len(images):
        masks = {x: folders for x, folders in masks.items() if x not in shared or x in marked}
    return {x: folders for x, folders in images.items() if x not in masks}, masks


def _paired(images: Files, masks: Files, class_pattern: str | None) -> dict[Path, list[Path]]:
    """By whole names if that pairs as many as anything; else by the parts that they share."""
    shared_folders = {x for xs in images.values() for x in xs} & {
        x for xs in masks.values() for x in xs
    }
    has_splits = len({*map(_split, masks.values())}) > 1
    image_names = {x: _name(x) for x in images}
    mask_names = {x: _name(_without_class(x, class_pattern)) for x in masks}

    def pair(
        ours: Mapping[Path, Hashable], theirs: Mapping[Path, Hashable]
    ) -> tuple[int, dict[Path, list[Path]]]:
        def key(name: Hashable, folders: tuple[str, ...]) -> Hashable:
            shared = tuple(x for x in folders if x in shared_folders)
            return (name, shared, has_splits and _split(folders)) if name or shared else object()

        index = collections.defaultdict(list)
        for mask, name in theirs.items():
            index[key(name, masks[mask])].append(mask)
        keys = {image: key(name, images[image]) for image, name in ours.items()}
        return len(index.keys() & keys.values()), {x: index.get(keys[x], []) for x in images}

    tries = [pair(image_names, mask_names)]
    if tries[0][0] < len(images):
        for part in (_WORDS, _WORDS_AND_NUMBERS):
            ours, theirs = (_parts(names, part.findall) for names in (image_names, mask_names))
            tries.append(pair(_telling(ours, theirs), _telling(theirs, ours)))
        if len(set(images.values())) == len(images):  # Each image has a folder of its own.
            tries.append(pair(dict.fromkeys(images), dict.fromkeys(masks)))
    return max(tries, key=lambda found: found[0])[1]


def _without_class(path: Path, pattern: str | None) -> Path:
    match = pattern and re.search(pattern, f"/{path.name}")
    if not match:
        return path
    stem = match.string[: match.start(1)] + match.string[match.end(1) :]
    return Path(stem_of(Path(stem)).strip("_ .-") + ".mask")


def _parts(names: dict[Path, str], split: Callable[[str], list[str]]) -> dict[Path, list[str]]:
    return {
        path: [x.lstrip("0").casefold() or "0" for x in split(name)] for path, name in names.items()
    }


def _telling(ours: dict[Path, list[str]], theirs: dict[Path, list[str]]) -> dict[Path, Hashable]:
    """Each name without the parts that only say what kind of file it is.

    Those are the parts that many of our names have, and none of theirs. A rarer one, such as the
    number of an image that has no mask, tells files apart and must stay.
    """
    counts = collections.Counter(x for parts in ours.values() for x in set(parts))
    shared = set().union(*theirs.values())

    def is_telling(part: str) -> bool:
        least = 1 if part.isdecimal() else 0.2 if part.isalpha() else 0.5
        return part in shared or counts[part] < least * len(ours)

    return {path: tuple(filter(is_telling, parts)) for path, parts in ours.items()}


def _check_pairs(
    pairs: dict[Path, list[Path]], images: _Place, masks: _Place, are_classes: bool
) -> None:
    """A mask has one image. An image's masks are of one kind, unless each is a class."""
    owners: dict[Path, Path] = {}
    for image, found in pairs.items():
        for mask in found:
            if owners.setdefault(mask, image) != image:
                patterns = _pattern(images, owners[mask].suffix), _pattern(masks, mask.suffix)
                raise InputError(
                    f"Cannot tell whether {mask} belongs to {owners[mask]} or {image}. Give each "
                    f"pair a name of its own, or choose by patterns, as in: {_command(*patterns)}"
                )
        # In x_mask and x_mask_1, the numbers count the objects of one class.
        stems = sorted(map(stem_of, found))
        are_numbered = all(re.fullmatch(rf"{re.escape(stems[0])}[_ -]\d+", x) for x in stems[1:])
        if not (are_numbered or are_classes):
            raise InputError(_choice_of_masks(image, found, images, masks))


def _choice_of_masks(image: Path, found: Collection[Path], images: _Place, masks: _Place) -> str:
    pattern = by_folder = "([^/]+)/[^/]+$"
    united = ""
    if len({x.parent for x in found}) > 1:
        choices = [f"{root_of(masks)}/**/{x.parent.name}/*" for x in found]
    else:
        choices = [_pattern(masks, _last_word(x, found)) for x in found]
        pattern = r"([^/_.]+)(?:_mask|_seg)?\.[^/]+$"
        if min(found).parent != root_of(masks):
            united = f"If their folder is one class, add --label-pattern {shlex.quote(by_folder)}\n"
    commands = "\n".join(_command(images, choice) for choice in choices[::-1][:10])
    return (
        f"{image} has masks of several kinds: {listed([*found])}. If each is a class, add "
        f"--label-pattern {shlex.quote(pattern)}\n{united}"
        f"To learn only one kind, use one of:\n{commands}"
    )


def _way_forward(
    images: _Place, masks: _Place, missing: Sequence[Path], paired: Sequence[Path]
) -> str:
    text = f"{masks} has no mask for {listed(missing)}."
    if not paired:
        return f"{text} Rename the files so that a mask shares a word or a number with its image."
    for ending in (paired[0].suffix, _last_word(paired[0], ())):
        if {x for x in (*paired, *missing) if x.name.endswith(ending)} == set(paired):
            command = _command(_pattern(images, ending), masks)
            return f"{text} If those are no images to learn from, use: {command}"
    return (
        f"{text} To leave those out, use: {_command(images, masks)} --unmasked skip\n"
        "If they show nothing but background, use --unmasked background."
    )


def _last_word(path: Path, others: Collection[Path]) -> str:
    """The end of a file's name, with as many words as tell it from some others."""
    words = re.findall(r"[_ .-]?[^_ .-]+", stem_of(path))
    endings = (
        "".join(words[k:]) + path.name.removeprefix(stem_of(path)) for k in range(len(words))[::-1]
    )
    telling = (x for x in endings if sum(y.name.endswith(x) for y in others) <= 1)
    return next(telling, path.name)


def _pattern(spec: _Place, ending: str) -> str:
    return f"{root_of(spec)}/**/*{ending}"


def _command(images: _Place, masks: _Place) -> str:
    return f"--data {shlex.quote(str(images))} --masks {shlex.quote(str(masks))}"
