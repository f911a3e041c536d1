"""Find the stimulus or image that a label names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from posixpath import splitext

import numpy as np

from calcarine.data.images import Picture
from calcarine.data.roles import listed, tidy
from calcarine.errors import DataError, suggest


def first_repeated(labels: Iterable[str]) -> str | None:
    seen = set()
    for label in labels:
        if label in seen:
            return str(label)
        seen.add(label)
    return None


def _tails(path: str) -> list[str]:
    """a/b/c, b/c and c. Windows writes backslashes."""
    parts = [part for part in tidy(path).replace("\\", "/").split("/") if part != "."]
    return ["/".join(parts[start:]) for start in range(len(parts))] or [""]


class FileIndex:
    """Finds an image by its path, with or without its suffix, and with more or fewer leading folders."""

    def __init__(self, pictures: Iterable[Picture]) -> None:
        self.pictures = {picture.name: picture for picture in pictures}
        self._whole: dict[str, set[str]] = defaultdict(set)
        self._ending: dict[str, set[str]] = defaultdict(set)
        for name in self.pictures:
            for depth, tail in enumerate(_tails(name)):
                for spelling in (tail, splitext(tail)[0]):
                    (self._ending if depth else self._whole)[spelling].add(name)

    def candidates(self, label: str) -> set[str]:
        whole, *shorter = _tails(label)
        found = [self._whole.get(whole), self._ending.get(whole), *map(self._whole.get, shorter)]
        return next(filter(None, found), set())

    def find(self, label: str, what: str) -> Picture:
        names = sorted(self.candidates(label))
        if len(names) > 1:
            raise DataError(f"{what}: {label!r} could be any of the images {listed(names)}. Give its whole path.")
        if not names:
            raise DataError(f"{what}: there is no image {label!r}. {suggest(label, self.pictures, most=5)}")
        return self.pictures[names[0]]

    def find_all(self, labels: Sequence[str], what: str) -> list[Picture]:
        """A label may recur, but two labels for one file mean that one of their images is absent."""
        found = [self.find(label, what) for label in labels]
        label_of: dict[str, str] = {}
        for label, picture in zip(labels, found, strict=True):
            if (other := label_of.setdefault(picture.name, label)) != label:
                raise DataError(f"{what}: {other!r} and {label!r} both lead to the image {picture.name}.")
        return found


@dataclass(frozen=True)
class Roster:
    """The stimuli or units that labels may name: by id, or else by their image's file."""

    noun: str
    ids: list[str]
    pictures: Sequence[Picture] = ()  # one for each id, or none

    @cached_property
    def _files(self) -> FileIndex:
        return FileIndex(self.pictures)

    def knows(self, labels: Sequence[str]) -> bool:
        return set(labels) <= set(self.ids) or all(map(self._files.candidates, labels))

    def rows(self, labels: Sequence[str], what: str) -> np.ndarray:
        """The position of each label. No two share one."""
        if list(labels) == self.ids:
            return np.arange(len(labels))
        if twice := first_repeated(labels) or first_repeated(self.ids):
            raise DataError(f"{what} cannot be matched by id: the {self.noun} {twice!r} occurs more than once.")
        row_of = {name: row for row, name in enumerate(self.ids)}
        unknown = [label for label in labels if label not in row_of]
        if not unknown:
            return np.array([row_of[label] for label in labels], int)
        nameless = [label for label in unknown if not self._files.candidates(label)]
        if not nameless and self.knows(labels):
            rows = self._rows_by_file(labels, what)
            # Numbered ids and numbered files may overlap and mean different images.
            if all(row_of.get(label, row) == row for label, row in zip(labels, rows, strict=True)):
                return np.array(rows, int)
        strays = nameless or unknown
        raise DataError(
            f"{what} are matched by id, but there is no {self.noun} {strays[0]!r} "
            f"({len(strays)} of {len(labels)} ids are unknown). {suggest(strays[0], self.ids, most=5)}"
        )

    def _rows_by_file(self, labels: Sequence[str], what: str) -> list[int]:
        names = [picture.name for picture in self.pictures]
        if twice := first_repeated(names):
            raise DataError(f"{what} cannot be matched by file: several stimuli show {twice}. Use their ids.")
        row_of = {name: row for row, name in enumerate(names)}
        return [row_of[picture.name] for picture in self._files.find_all(labels, what)]
