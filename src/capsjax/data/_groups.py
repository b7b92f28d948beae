"""Which examples belong together: as the user says, or as the data shows.

A group that was not needed costs little, and one that was missed ruins every figure.
"""

import collections
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._annotate import found_in
from capsjax.data._cells import ColumnError, is_number
from capsjax.data._listing import Listing, Row, words_of
from capsjax.data._options import Options

_MANY = 10  # So many values that repeat are ids, whatever they are called.
_PEOPLE = "patient|pat|subject|subj|participant|volunteer|donor|person|speaker|actor|writer|user"
_ORIGINS = "sub|case|animal|video|lesion|slide|specimen"
# In a file's name, these words often only number the files.
_THINGS = "study|recording|record|session|clip|scan|series|object"
_ID_WORDS = ("id", "no", "nr", "number", "uid", "name", "code")
_ID = "|".join(_ID_WORDS)
_GROUP_NAME = re.compile(
    rf"({_ID})*(({_PEOPLE})s?|{_ORIGINS}|{_THINGS})+(({_ID}|num)s?)*|group(s|ids?)|pid|mrn"
)
_GROUP_IN_PATH = rf"(?i)(?<![a-z])((?:{_PEOPLE}|{_ORIGINS})[ _-]?(?:id)?[ _-]?\d+)"
FOLDERS = "the folders"


def with_groups(listing: Listing, root: Path, options: Options) -> Listing:
    """Give each example its group, if there are any."""
    rows, pattern = listing.rows, options.group_pattern
    if "none" in (pattern, options.group_column):
        return _grouped(listing, [None] * len(rows))
    if pattern is not None:
        if not rows[0].example.files:
            raise ColumnError("group_pattern reads the paths of files, and this data has none.")
        return _grouped(listing, [_group_in(row.example.files[0], root, pattern) for row in rows])
    if rows[0].group is not None:
        return listing
    candidates = _named_or_many(rows, root)
    given = {row.split for row in rows}
    shares = {"validation": options.validation_share, "test": options.test_share}
    needed = max(2, 1 + sum(name not in given and x != 0 for name, x in shares.items()))
    if any(row.example.headers[0].patient for row in rows):
        patients = [row.example.headers[0].patient or row.example.name for row in rows]
        if _per_class(patients, rows, options) >= needed or not candidates:
            candidates = {"the headers' patient ids": patients}
    counts = {name: _per_class(x, rows, options) for name, x in candidates.items()}
    usable = {name: candidates[name] for name, count in counts.items() if count >= needed}
    if not usable and max(counts.values(), default=1) > 1 and options.run is None:
        raise InputError(
            f"Most classes have only two groups in {listed([*candidates])}, which cannot fill "
            "three splits. Give --validation-share 0 to keep them whole, or --group-column none."
        )
    if not usable:
        note = f"Each class is one group in {listed([*candidates])}, so no group is held out whole."
        return listing.noting(note) if candidates else listing
    name = _outermost(usable, ask=options.run is None)
    note = (
        f"The {len(set(usable[name])):,} groups in {name} each stay in one split. "
        "--group-column none undoes that."
    )
    return _grouped(listing, usable[name]).noting(note)


def names_groups(name: str) -> bool:
    """Whether a column or an array is named like the ids of patients or other groups."""
    return bool(_GROUP_NAME.fullmatch("".join(words_of(name))))


def _named_or_many(rows: Sequence[Row], root: Path) -> dict[str, list[str]]:
    """What is named like ids, or else the attributes with many values that repeat."""
    named, many = {}, {}
    for name in dict.fromkeys(name for row in rows for name in row.attributes):
        # An example whose value is missing is a group of its own.
        groups = [row.attributes.get(name) or row.example.name for row in rows]
        values = {row.attributes.get(name) for row in rows} - {None, ""}
        if len(set(groups)) == len(rows):
            continue
        is_id = any(word in _ID_WORDS for word in words_of(name)) or name.lower() == "group"
        if name.startswith(FOLDERS):
            is_named = all(re.search(r"\d", str(x)) for x in values)
        else:
            is_named = names_groups(name)
            name = f"the column {name}"
        is_measure = all(is_number(str(x)) for x in values) and not is_id
        if is_named:
            named[name] = groups
        elif len(values) >= _MANY and len(set(groups)) <= 0.75 * len(rows) and not is_measure:
            many[name] = groups
    if in_paths := _in_paths(rows, root):
        named["the files' paths"] = in_paths
    return named or many


def _in_paths(rows: Sequence[Row], root: Path) -> list[str]:
    """Each example's group, if most paths hold an id such as `patient07` and some share one."""
    if not rows[0].example.files:
        return []
    ids = [found_in(row.example.files[0], root, _GROUP_IN_PATH) for row in rows]
    groups = [x or row.example.name for x, row in zip(ids, rows, strict=True)]
    are_shared = 1 < len(set(groups)) < len(groups)
    return groups if are_shared and 2 * ids.count(None) <= len(ids) else []


def _per_class(groups: Sequence[str], rows: Sequence[Row], options: Options) -> int:
    """A usual class's training groups: one, if the groups themselves are to be told apart."""
    by_class = collections.defaultdict(set)
    for group, row in zip(groups, rows, strict=True):
        if row.split == "train":
            is_one_class = len(row.label) == 1 and not (options.kind.are_numbers or row.mask)
            by_class[row.label if is_one_class else ()].add(group)
    return statistics.median_high(map(len, by_class.values())) if by_class else 0


def _outermost(candidates: Mapping[str, Sequence[str]], ask: bool) -> str:
    """The candidate that holds all the others' groups whole, as patients hold their lesions."""
    name = min(candidates, key=lambda name: len(set(candidates[name])))
    for inner in candidates.values():
        if ask and len(set(zip(inner, candidates[name], strict=True))) > len(set(inner)):
            raise InputError(
                f"The examples may be grouped by {listed([*candidates])}, which cut across each "
                "other. Choose with --group-column or --group-pattern, or give --group-column none."
            )
    return name


def _group_in(path: Path, root: Path, pattern: str) -> str:
    group = found_in(path, root, pattern) or found_in(path.absolute(), Path("/"), pattern)
    if group is None:
        raise ColumnError(f"--group-pattern {pattern} finds no group in {path}.")
    return group


def _grouped(listing: Listing, groups: Sequence[str | None]) -> Listing:
    pairs = zip(listing.rows, groups, strict=True)
    return listing.replace(rows=[row._replace(group=group) for row, group in pairs])


def folder_attributes(names: Sequence[str]) -> dict[str, str]:
    """The attributes of an example whose folders, below any that have a meaning, are these."""
    return {f"{FOLDERS} of level {k}": "/".join(names[:k]) for k in range(1, len(names) + 1)}
