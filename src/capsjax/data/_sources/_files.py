"""Finds the files that are examples, and those that are one example's modalities."""

import collections
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from capsjax._errors import InputError
from capsjax._text import listed, normal_text
from capsjax.data._readers import FORMATS, ending_of, format_of, stem_of

_SYSTEM_FILES = ("__macosx", "@eadir", "$recycle.bin", "__pycache__", "thumbs.db", "desktop.ini")
_DOCUMENT = re.compile(r"(read.?me|licen[cs]e|(sha\d+|md5)sums).*\.txt", re.IGNORECASE)
_TEXT_WEIGHT = 0.25  # Text files are examples only where they far outnumber the others.
# The last word of a scan's name: nnU-Net's number of a channel, or a modality.
_MODALITY = re.compile(
    r"(?P<case>.*?)(^|[_-])(?P<word>00[01]\d|t[12](c|ce|gd|n|w|f)?|flair|dwi|adc|pd|ct|pet|suv)",
    re.IGNORECASE,
)


def is_example_name(name: str) -> bool:
    """Whether a name ends like that of a file that can be an example."""
    return ending_of(name) in FORMATS


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries in name order, without hidden ones and the system's own."""
    return [folder / entry.name for entry in _scan(folder)]


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [x for x in entries if x.name[0] != "." and x.name.lower() not in _SYSTEM_FILES]
    return sorted(visible, key=lambda entry: normal_text(entry.name))


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in a folder."""
    return [folder / entry.name for entry in _scan(folder) if entry.is_dir()]


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files at any depth, with a folder of thumbnails as one. It follows links once."""
    ancestors |= {folder.resolve()}
    entries = _scan(folder)
    # Among the classes' folders, "thumbs" is a class.
    has_files = any(not x.is_dir() and is_example_name(x.name) for x in entries)
    thumbnails = ("thumbnails", "thumbs") if has_files else ("thumbnails",)
    for entry in entries:
        path = folder / entry.name
        if entry.is_symlink() and not path.exists():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which is not there. Mend or remove it."
            )
        if not entry.is_dir() or entry.name.lower() in thumbnails:
            yield path
        elif path.resolve() not in ancestors:
            yield from walk(path, ancestors)


def find_examples(spec: Path) -> tuple[list[Path], list[Path]]:
    """The commonest kind of file in a folder or among a pattern's matches, and all the others."""
    matches = [spec] if spec.is_dir() else map(Path, glob.glob(str(spec), recursive=True))  # noqa: PTH207
    paths = [x for match in sorted(matches) for x in (walk(match) if match.is_dir() else [match])]
    formats = {x: None if _DOCUMENT.fullmatch(x.name) else format_of(x) for x in paths}
    counts = collections.Counter(row.kind for row in formats.values() if row)
    weights = {kind: n * _TEXT_WEIGHT if kind == "text" else n for kind, n in counts.items()}
    kinds = {max(weights, key=lambda kind: (weights[kind], kind == "slice"), default="")}
    if kinds == {"picture"}:  # Slices are pictures too. Fewer pictures beside them are previews.
        kinds.add("slice")
    examples = dict.fromkeys(x for x, row in formats.items() if row and row.kind in kinds)
    others = [x for x in formats if x not in examples]
    voxels = {x for x in others if x.suffix == ".img" and x.with_suffix(".hdr") in examples}
    return list(examples), [x for x in others if x not in voxels]


def left_out(others: Sequence[Path]) -> list[str]:
    """A note on the files that are no examples, if there are any."""
    note = f"Left out {len(others):,} files of other kinds, masks or thumbnails: {listed(others)}."
    return [note] if others else []


def by_case(
    files: Sequence[Path], known: Sequence[str] = ()
) -> tuple[dict[Path, tuple[Path, ...]], tuple[str, ...]]:
    """Each example's name and files, and the words that tell those apart, as in `x_t1`, `x_t2`.

    With the `known` words of a run, any other file is left out.
    """
    cases = collections.defaultdict[Path, dict[str, Path]](dict)
    singles: tuple[dict[Path, tuple[Path, ...]], tuple[()]] = {x: (x,) for x in files}, ()
    for path in files:
        match = _MODALITY.fullmatch(stem_of(path))
        if match and (not known or match["word"].lower() in known):
            cases[path.with_name(f"{match['case']}.case")][match["word"].lower()] = path
        elif not known:
            return singles
    if not cases:
        return singles
    words = known or sorted({word for case in cases.values() for word in case})
    lacking = {
        case: set(words) - own.keys() for case, own in cases.items() if len(own) < len(words)
    }
    if words[0].isdecimal():  # Numbers may as well count a folder's files.
        share_folders = len({case.parent for case in cases}) < len(cases)
        are_channels = share_folders and [*map(int, words)] == [*range(len(words))]
    else:
        are_channels = len(words) > 1
    if not known and (not are_channels or 2 * len(lacking) > len(cases)):
        return singles
    for case, missing in lacking.items():
        present = next(iter(cases[case].values()))
        raise InputError(
            f"{present} has no {listed(sorted(missing))} beside it, which is a channel."
        )
    return {case: tuple(own[x] for x in words) for case, own in cases.items()}, tuple(words)
