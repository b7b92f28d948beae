"""Patients and other groups that the files' paths name."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from capsjax._errors import InputError
from capsjax.data._found import ColumnError, Found, Options
from capsjax.data._images import ImageFiles, start_of
from capsjax.data._scans import dicom_patient, is_dicom
from capsjax.data._source import Source
from capsjax.data._sources._paths import root_of

_LEAST_FOLDERS = 3


def check_pattern(pattern: Any) -> None:
    """Require a regular expression with a group."""
    try:
        groups = re.compile(pattern).groups
    except (re.error, TypeError) as error:
        raise InputError(f"group_pattern is no regular expression: {error}.") from None
    if not groups and pattern != "none":
        raise InputError(
            r"group_pattern needs brackets around what names the group, as in '(patient\d+)'."
        )


def with_groups(found: Found, source: Source, options: Options) -> Found:
    """Give each example the group that `group_pattern` finds in its path."""
    are_files = all(isinstance(x.images, ImageFiles) for x in found.splits.values())
    if options.group_pattern is None and are_files and _are_dicom(found):
        return _with_patients(found)
    if options.group_pattern in (None, "none"):
        return _with_hint(found) if are_files and found.has_masks else found
    if not are_files:
        raise ColumnError("group_pattern reads the paths of files, and this data has none.")
    pattern = re.compile(str(options.group_pattern))
    root = root_of(source.data)

    def group(path: Path) -> str:
        inner = path.relative_to(root) if path.is_relative_to(root) else path
        match = pattern.search(inner.as_posix()) or pattern.search(path.absolute().as_posix())
        if match is None or not match[1]:
            raise ColumnError(f"--group-pattern {pattern.pattern} finds no group in {path}.")
        return match[1]

    splits = {
        name: dataclasses.replace(x, groups=[*map(group, x.images.paths)])
        for name, x in found.splits.items()
    }
    return dataclasses.replace(found, splits=splits)


def _are_dicom(found: Found) -> bool:
    splits = found.splits.values()
    return all(x.groups is None and is_dicom(start_of(x.images.paths[0])) for x in splits)


def _with_patients(found: Found) -> Found:
    patients = {name: [*map(dicom_patient, x.images.paths)] for name, x in found.splits.items()}
    everybody = set().union(*patients.values())
    if "" in everybody or len(everybody) < _LEAST_FOLDERS:
        return found.noting(
            "The files' patient ids tell too few patients apart. To keep each patient in one "
            "split, give --group-pattern."
        )
    splits = {
        name: dataclasses.replace(x, groups=patients[name]) for name, x in found.splits.items()
    }
    note = f"Each of {len(everybody):,} patients stays in one split (--group-pattern)."
    return dataclasses.replace(found, splits=splits).noting(note)


def _with_hint(found: Found) -> Found:
    paths = (
        found.splits["train"].images.paths
        if len(found.splits) == 1 and "train" in found.splits
        else []
    )
    folders = {path.parent for path in paths}
    if not _LEAST_FOLDERS <= len(folders) < len(paths):
        return found
    return found.noting(
        f"The images lie in {len(folders):,} folders. If each is a patient, keep it in one split "
        "with --group-pattern '(.*)/'."
    )
