"""The masks that an image's name suggests."""

import collections
import re
from collections.abc import Collection
from pathlib import Path

from capsjax.data._images import normal_text, stem_of

_MASK_WORD = "(masks?|gt|seg|segmentation|label|anno|annotation)"
MARK = re.compile(rf"[_ .-]{_MASK_WORD}([_ -]?\d{{1,2}})?$|^{_MASK_WORD}[_ -]", re.IGNORECASE)
_WORDS, _WORDS_AND_NUMBERS = re.compile(r"[^_ .-]+"), re.compile(r"\d+|[^\W\d_]+")

Candidates = dict[Path, list[Path]]


def candidates(images: Collection[Path], masks: Collection[Path]) -> Candidates:
    """By whole names if that pairs as many as anything; else by the words or numbers they share."""
    index = collections.defaultdict(list)
    for mask in masks:
        stem = normal_text(stem_of(mask))
        for key in {stem, MARK.sub("", stem)}:
            index[key].append(mask)
    exact = {image: index.get(normal_text(stem_of(image)), []) for image in images}
    if all(exact.values()):
        return exact
    tries = [exact, *(_by_parts(images, masks, x) for x in (_WORDS, _WORDS_AND_NUMBERS))]
    return max(tries, key=lambda found: len({x[0] for x in found.values() if x}))


def _by_parts(
    images: Collection[Path], masks: Collection[Path], part: re.Pattern[str]
) -> Candidates:
    def parts_of(path: Path) -> list[str]:
        stem = MARK.sub("", normal_text(stem_of(path)))
        return [x.lstrip("0").casefold() or "0" for x in part.findall(stem)]

    ours = {path: parts_of(path) for path in images}
    theirs = {path: parts_of(path) for path in masks}
    index = collections.defaultdict(list)
    for mask, key in _keys(theirs, ours).items():
        index[key].append(mask)
    return {image: index.get(key, []) if key else [] for image, key in _keys(ours, theirs).items()}


def _keys(
    ours: dict[Path, list[str]], theirs: dict[Path, list[str]]
) -> dict[Path, tuple[str, ...]]:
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
