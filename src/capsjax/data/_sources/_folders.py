"""A tree of folders, whose levels name the splits, the folds and the classes."""

import collections
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from capsjax._errors import InputError
from capsjax._text import listed, normal_text
from capsjax.data._cells import ColumnError
from capsjax.data._groups import folder_attributes
from capsjax.data._labels import class_name
from capsjax.data._listing import (
    Example,
    Layout,
    Listing,
    Row,
    fold_within,
    split_name,
    split_within,
    words_of,
)
from capsjax.data._options import Options
from capsjax.data._readers import format_of, stem_of
from capsjax.data._sources._archives import root_of
from capsjax.data._sources._files import by_case, find_examples, left_out, subfolders
from capsjax.data._sources._outlines import MASK_FOLDER, refuse_outlines

_MASK_WORDS = frozenset(["mask", "masks", "gt", "groundtruth", "segmentation", "segmentations"])
_MASK_ENDING = re.compile(r"(^|[_ -])(mask|gt|seg|segmentation)([_ -]?\d+)?$", re.IGNORECASE)
_PERSON = re.compile(r"(actor|speaker|patient|subject|participant|session)[ _-]?\d+", re.IGNORECASE)
_LEAST_TWINS = 3
_SPLITS_ADVICE = "Keep at most one each of train, val and test."

# For each folder that holds examples, the folders down to it that have no meaning yet.
Levels = dict[Path, list[Path]]


def read_folder(spec: Path, options: Options) -> Listing:
    """List the examples below a folder, or those of them that a pattern matches."""
    root = root_of(spec)
    if options.names_columns:
        raise ColumnError(f"{spec} holds no table, so it has no columns to name.")
    if options.label_column not in (None, ("1",), ("2",)):
        raise ColumnError(
            "For folders, --label-column is the level of the folders that name the classes: "
            "1 or 2. To name a table's column, give the table as the data."
        )
    files, others = find_examples(spec)
    if not files:
        kinds = f" It holds {listed([x.name for x in others])}." if others else ""
        raise InputError(f"{spec} has no files of a format that capsjax reads.{kinds}")
    files, others = _without_masks(root, files, others, options)
    if spec == root:
        _ask_for_ending(root, files)
    levels = {x: [*reversed([x, *x.parents][: len(x.parts) - len(root.parts)])] for x in _of(files)}
    while all(levels.values()) and len({x[0] for x in levels.values()}) == 1:
        if not is_wrapper(next(iter(levels.values()))[0], options):
            break
        levels = {folder: rest[1:] for folder, rest in levels.items()}
    folds = _take_folds(levels)
    splits = _take_splits(levels)
    if any(map(folds.get, splits)):
        raise InputError(f"Each fold in {root} has its own splits. Give one of them as the data.")
    classes = (
        {} if options.label_pattern else _classes(root, levels, splits, files, others, options)
    )

    unplaced = {x for x in levels if (splits and x not in splits) or (classes and x not in classes)}
    notes = left_out(others)
    if unplaced:
        count = sum(x.parent in unplaced for x in files)
        where = listed(sorted(unplaced))
        notes.insert(0, f"Left out {count:,} files that are unlabelled or in no split, in {where}.")
        files = [x for x in files if x.parent not in unplaced]
    cases, modalities = by_case(files) if _kind(files) == "volume" else ({}, ())
    rows = []
    for paths in cases.values() or [(x,) for x in files]:
        folder = paths[0].parent
        split = split_within(splits[folder].name) if splits else "train"
        label = (classes[folder],) if classes else ()
        below = folder_attributes([x.name for x in levels[folder] if x.name not in label])
        rows.append(
            Row(Example(paths), label, str(split), fold=folds.get(folder), attributes=below)
        )
    origins = {str(split_within(x.name)): f"the folder {x}" for x in splits.values()}
    origins = origins or {"train": f"the folder {root}"}
    return Listing(rows, origins, notes=notes, layout=Layout(modalities=modalities))


def is_wrapper(folder: Path, options: Options) -> bool:
    """Whether an only folder has no meaning: it is no split, nor one of a run's classes."""
    classes = options.run.targets.names if options.run else ()
    if normal_text(folder.name) not in classes:
        return not split_within(folder.name)
    inner = subfolders(folder)
    return any(normal_text(x.name) in classes or split_within(x.name) for x in inner)


def _of(files: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(x.parent for x in files))


def _kind(files: Sequence[Path]) -> str:
    row = format_of(files[0])
    return row.kind if row else ""


def _without_masks(
    root: Path, files: list[Path], others: list[Path], options: Options
) -> tuple[list[Path], list[Path]]:
    """Move any masks from the examples to the other files, since masks are never classified."""
    command = f"--data {shlex.quote(str(root))} --masks {shlex.quote(str(root))}"
    folders = set(_of(files))
    mask_folders = _mask_folders(root, folders - {root})
    marked = [x for x in files if _MASK_ENDING.search(stem_of(x))]
    stems = {x.with_name(stem_of(x)) for x in files} if marked else set()
    masks = {x for x in marked if x.parent / _MASK_ENDING.sub("", stem_of(x)) in stems}
    if _kind(files) == "volume":  # Their scans' names end in a modality.
        masks = set(marked)
    is_each_a_case = len(_of(marked)) == len(masks) == len(folders) > 1
    if (mask_folders or is_each_a_case) and not (options.label_column or options.label_pattern):
        raise InputError(
            f"{min(mask_folders or masks)} seems to hold masks. To classify without them, give "
            f"--label-column 1. To learn them, use: {command}"
        )
    masks.update(x for x in files if x.parent in mask_folders and x.parent.parent != root)
    return [x for x in files if x not in masks], [*others, *sorted(masks)]


def _ask_for_ending(root: Path, files: Sequence[Path]) -> None:
    """Refuse a folder in which most files have a twin, as `1.png` is of `1.jpg`."""
    counts = collections.Counter(x.parent for x in files)
    by_stem = collections.defaultdict(list)
    for path in files:
        by_stem[path.parent, stem_of(path)].append(path)
    twins = [paths for paths in by_stem.values() if len(paths) > 1]
    for folder, pairs in collections.Counter(paths[0].parent for paths in twins).items():
        if pairs >= _LEAST_TWINS and 4 * pairs > counts[folder]:
            first, second, *_ = next(paths for paths in twins if paths[0].parent == folder)
            below = f"{root}/**/*" if folder == root else f"{root}/*/**/*"
            one, other, both = (shlex.quote(below + x) for x in (first.suffix, second.suffix, ""))
            raise InputError(
                f"{first} has {second.name} beside it, and most files there have such a twin, "
                f"which may be a mask or a copy. Choose with --data {one} or --data {other}, or "
                f"take both with --data {both}. For masks, add --masks."
            )


def _mask_folders(root: Path, folders: Collection[Path]) -> set[Path]:
    """A folder `masks` within a class or beside `images`, or `trainannot` beside `train`."""
    have_images = {x.parent for x in folders if "image" in x.name.lower()}
    found = set()
    for folder in folders:
        words, parent = words_of(folder.name), folder.parent
        images = parent / MASK_FOLDER.sub("", folder.name)
        if "".join(words) in _MASK_WORDS or words[-1:] == ["masks"]:
            is_class = parent == root or split_within(parent.name) or fold_within(parent.name)
            found |= {folder} if parent in have_images or not is_class else set()
        elif images != folder and split_within(images.name) and images in folders:
            found.add(folder)
    return found


def _take_folds(levels: Levels) -> dict[Path, str]:
    """Remove the level of folders such as `fold1`, and give each folder's fold."""
    named = {x: y for x, rest in levels.items() for y in rest if fold_within(y.name)}
    if len({y.name for y in named.values()}) < 2:
        return {}
    for folder, fold in named.items():
        levels[folder].remove(fold)
    return {folder: str(fold_within(fold.name)) for folder, fold in named.items()}


def _take_splits(levels: Levels) -> dict[Path, Path]:
    """Remove the level of the splits, above the classes or within them, and give each one's."""
    tops = {rest[0] for rest in levels.values() if rest}
    named = {x: name for x in sorted(tops) if (name := split_within(x.name))}
    nested = named.keys() & {rest[0] for rest in levels.values() if rest[1:]}
    kinds = set(named.values())
    # A folder named train among other classes is the vehicle, and test_tube is a class too.
    holds_classes = any(split_name(x.name) and x not in levels for x in nested)
    are_most_nested = len(kinds) > 1 and 2 * len(nested) > len(named)
    are_splits = holds_classes or (
        "train" in kinds and (len(kinds) == len(tops) or are_most_nested)
    )
    if not are_splits:
        within = {
            x: rest[1] for x, rest in levels.items() if rest[1:] and split_within(rest[1].name)
        }
        if {levels[x][0] for x in within} != tops:
            return {}
        for folder in (x for x, rest in levels.items() if rest and x not in within):
            raise InputError(f"{folder} holds examples that are in no split's folder. Move them.")
        for folder in within:
            del levels[folder][1]
        return within
    if len(kinds) < len(named):
        raise InputError(f"{listed([*named])} name a split twice. {_SPLITS_ADVICE}")
    splits = {x: rest.pop(0) for x, rest in levels.items() if rest and rest[0] in named}
    for split in named:  # An archive may have unpacked into a folder of its own name.
        inner = [levels[x] for x in splits if splits[x] == split]
        if all(x[1:] and split_within(x[0].name) == named[split] for x in inner):
            for rest in inner:
                del rest[0]
    return splits


def _classes(
    root: Path,
    levels: Levels,
    splits: dict[Path, Path],
    files: Sequence[Path],
    others: Sequence[Path],
    options: Options,
) -> dict[Path, str]:
    """The class of each folder that has one."""
    level = int(options.label_column[0]) - 1 if options.label_column else 0
    if level and not any(rest[1:] for rest in levels.values()):
        level = 0  # The first level was that of the folds.
    split_of = {x: split_within(y.name) for x, y in splits.items()} or dict.fromkeys(
        levels, "train"
    )
    owners = {x: levels[x][level] for x in split_of if levels[x][level:]}
    names = {owner.name for x, owner in owners.items() if split_of[x] == "train"}
    for split in {"validation", "test"} if names else ():  # A competition's are unlabelled.
        own = {owner.name for x, owner in owners.items() if split_of[x] == split}
        if len(own) < 2 and not own & names:
            owners = {x: owner for x, owner in owners.items() if split_of[x] != split}
            split_of = {x: name for x, name in split_of.items() if name != split}
    if not owners:
        refuse_outlines(x for x in others if x.parent.name.lower() in ("labels", "annotations"))
        raise InputError(
            f"{root} has no subfolders of classes. Put each class's files in a folder of its name, "
            "give a CSV file of paths and labels, or read the files' names with --label-pattern."
        )
    for folder in (x for x in levels if x not in owners):
        stray = next(x for x in files if x.parent == folder)
        is_document = not levels[folder] and _kind([stray]) == "text"
        if folder in split_of and not is_document:
            raise InputError(f"{stray} is in no class's folder. Move it into one, or away.")
        if folder not in splits and names.intersection(x.name for x in levels[folder]):
            outer = levels[folder][0].name
            raise InputError(
                f"{root} holds splits, so {outer!r} does not belong there. {_SPLITS_ADVICE}"
            )
    _refuse_empty(set(owners.values()), others)
    if not options.label_column:
        _ask_for_level(root, {x: levels[x] for x in owners}, options)
    return {folder: class_name(owner.name, str(owner)) for folder, owner in owners.items()}


def _refuse_empty(classes: Collection[Path], others: Collection[Path]) -> None:
    thumbnails = set(others)
    for parent in sorted({x.parent for x in classes}):
        for folder in subfolders(parent):
            if folder not in classes and folder not in thumbnails:
                held = listed([x.name for x in others if folder in x.parents])
                raise InputError(
                    f"The class folder {folder} has no images or other examples"
                    f"{held and f', only {held}'}. Fill it or remove it."
                )


def _ask_for_level(root: Path, levels: Levels, options: Options) -> None:
    inner: dict[str, set[str]] = {}
    for first, *rest in levels.values():
        inner.setdefault(first.name, set()).update(x.name for x in rest[:1])
    if options.run and inner.keys() <= set(options.run.targets.names):
        return
    shared, *different = {frozenset(names) for names in inner.values()}
    are_groups = all(_PERSON.fullmatch(x) or re.fullmatch(r"(p|case)[ _-]?\d+", x) for x in shared)
    if len(inner) > 1 and len(shared) > 1 and not different and not are_groups:
        raise InputError(
            f"Every folder in {root} holds the same subfolders, so the classes may be "
            f"{listed([*inner])} or {listed(sorted(shared))}. Choose the first with "
            "--label-column 1, or the second with --label-column 2."
        )
    if all(map(_PERSON.fullmatch, inner)):
        raise InputError(
            f"The folders {listed([*inner])} in {root} are people. If they are the classes, give "
            "--label-column 1. If the files' names hold the classes, give --label-pattern."
        )
