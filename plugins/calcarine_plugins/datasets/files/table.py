"""A table whose columns are found by their role."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from calcarine import DataError
from calcarine.data.images import natural_key
from calcarine.data.roles import ROLES, has_role, listed, plain, tidy
from calcarine_plugins.datasets.files.delimited import read_cells
from calcarine_plugins.datasets.files.numerals import parse_numbers

KNOWN = frozenset().union(*ROLES.values())


@dataclass(frozen=True)
class TableOptions:
    """What a registry entry says about its tables."""

    columns: Mapping[str, Sequence[str]]
    ignore: Sequence[str]
    decimal: str | None
    headers_seen: set[str] = field(default_factory=set)

    def check_all_found(self) -> None:
        """A mistyped name would otherwise drop a split or a grouping without a word."""
        for key, names in {**self.columns, "ignore": self.ignore}.items():
            if absent := [name for name in names if plain(name) not in self.headers_seen]:
                raise DataError(f"No table has the column {absent[0]!r}, which is given for {key}.")


@dataclass(frozen=True)
class Column:
    """Each row's text is `names[codes]`. The names are in natural order."""

    names: np.ndarray
    codes: np.ndarray

    @property
    def texts(self) -> list[str]:
        return self.names[self.codes].tolist()


class Table:
    def __init__(self, path: Path, options: TableOptions, has_header: bool = True) -> None:
        self.path, self.options = path, options
        self._given = {plain(name) for names in options.columns.values() for name in names}
        cells = read_cells(path, has_header, self._is_known)
        self._texts, self.lines, self.delimiter = cells.texts, cells.lines, cells.delimiter
        if not len(self.lines):
            raise DataError(f"{path} has no rows below its header.")
        # Only row names come without a header. Anything else means that the cells have shifted.
        if has_header and (nameless := [at for at, name in list(cells.header.items())[1:] if not name]):
            raise DataError(
                f"{path}: column {nameless[0] + 1} has values but no name. Check for unquoted decimal commas, "
                "and for a header that is one name short."
            )
        words = {at: plain(tidy(name)) for at, name in cells.header.items()}
        options.headers_seen.update(words.values())
        ignored = {plain(name) for name in options.ignore}
        self.header = {at: tidy(name) for at, name in cells.header.items() if words[at] not in ignored}
        if not self.header:
            raise DataError(f"{path} has no columns but those under `ignore`.")
        self._plain = {
            at: word
            for at in self.header
            if (word := words[at]) in self._given or word in KNOWN or word.removesuffix("s") in KNOWN
        }

    def _is_known(self, name: str) -> bool:
        return plain(name) in KNOWN or plain(name) in self._given

    def find(self, *roles: str) -> int | None:
        """The column of the first role that has one. A name given in `columns` comes before the usual ones."""
        for is_given in (True, False):
            for role in roles:
                given = {plain(name) for name in self.options.columns.get(role, ())}
                found = [
                    at
                    for at, word in self._plain.items()
                    if (word in given if is_given else word not in self._given and has_role(word, role))
                ]
                if len(found) > 1:
                    raise DataError(
                        f"{self.path}: any of the columns {listed(self.header[at] for at in found)} could be the "
                        f"{role}. Keep one, or choose with `columns: {{{role}: NAME}}`."
                    )
                if found:
                    return found[0]
        return None

    def lacks(self, role: str, advice: str = "") -> DataError:
        return DataError(
            f"{self.path} has no {role} column among {listed(self.header.values())}. "
            f"Name it with `columns: {{{role}: NAME}}`{advice}."
        )

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, line {self.lines[row]}, column {self.header[column] or column + 1!r}"

    def column(self, at: int) -> Column:
        codes, found = pd.factorize(self._texts[:, at])
        stripped = [tidy(text) for text in found]
        names = sorted(set(stripped), key=natural_key)
        code_of = {name: code for code, name in enumerate(names)}
        codes = np.array([code_of[text] for text in stripped])[codes]
        if "" in code_of:
            raise DataError(f"{self.place(int((codes == code_of['']).argmax()), at)}: the cell is empty.")
        return Column(np.array(names, object), codes)

    def numbers(self, columns: Sequence[int], advice: str = "") -> np.ndarray:
        """(row, column)."""

        def place(cell: int) -> str:
            return self.place(cell // len(columns), columns[cell % len(columns)])

        cells = self._texts[:, list(columns)].ravel().tolist()
        return parse_numbers(cells, self.options.decimal, self.delimiter, place, advice).reshape(len(self.lines), -1)

    def labels(self, roles: Sequence[str], owners: np.ndarray, noun: str) -> dict[str, np.ndarray]:
        """For each role that has a column, one label per owner. `owners` numbers each row's stimulus or unit."""
        labels, first_rows = {}, np.unique(owners, return_index=True)[1]
        for role in roles:
            if (at := self.find(role)) is None:
                if role == "split":
                    self._refuse_unnamed_split()
                continue
            column = self.column(at)
            if (differs := column.codes != column.codes[first_rows][owners]).any():
                row = int(differs.argmax())
                earlier = self.lines[first_rows[owners[row]]]
                raise DataError(f"{self.place(row, at)}: line {earlier} gives the same {noun} another {role}.")
            if role != "split":
                self._refuse_near_duplicates(column, at)
            labels[role] = column.names[column.codes[first_rows]]
        return labels

    def _refuse_unnamed_split(self) -> None:
        for at, name in self.header.items():
            first = self._texts[0, at].strip().casefold()
            if first in ("train", "test") and {plain(text) for text in pd.unique(self._texts[:, at])} == {
                "train",
                "test",
            }:
                raise DataError(
                    f"{self.path}: the column {name!r} holds train and test. "
                    f"Set `columns: {{split: {name}}}` to use it, or list it under `ignore`."
                )

    def _refuse_near_duplicates(self, column: Column, at: int) -> None:
        """Two spellings would make two regions of one, or let a group straddle folds. Single letters may differ."""
        spelling_of: dict[str, str] = {}
        for code, name in enumerate(column.names):
            word = unicodedata.normalize("NFKC", name).casefold().rstrip(".") if len(name) > 1 else name
            if (other := spelling_of.setdefault(word, name)) != name:
                raise DataError(
                    f"{self.place(int((column.codes == code).argmax()), at)}: {name!r} and {other!r} differ only in "
                    "letter case or form. Spell them alike, or further apart."
                )
