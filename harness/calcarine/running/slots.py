"""A cell apart from its loaded parts, and what became of it. Both are small enough to send to another machine."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from calcarine.compute import Compute
from calcarine.errors import CalcarineError, NotApplicableError, UnavailableError, explain
from calcarine.results.store import Identity, Names, Probes, Status, Store, summarise
from calcarine.running.job import Cell, Job

logger = logging.getLogger("calcarine")


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str = ""
    cell: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    out_of_reach: bool = False  # a download or a local file could not be had

    @classmethod
    def scored(cls, cell: str, result: xr.Dataset) -> "Outcome":
        return cls("ok", "", cell, summarise(result))

    @classmethod
    def of(cls, error: Exception, names: Sequence[str]) -> "Outcome":
        if not isinstance(error, CalcarineError):
            logger.debug("%s failed", " / ".join(names), exc_info=error)
        if isinstance(error, NotApplicableError):
            return cls("not-applicable", explain(error))
        if isinstance(error, UnavailableError):
            return cls("unavailable", explain(error), out_of_reach=True)
        return cls("failed", explain(error), out_of_reach=_for_want_of_a_file(error))


def _for_want_of_a_file(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, FileNotFoundError) or _for_want_of_a_file(error.__cause__))


@dataclass(frozen=True)
class Slot:
    """The place of one result in a store."""

    names: Names
    key: str
    probes: Probes

    @classmethod
    def of(cls, cell: Cell) -> "Slot":
        return cls((cell.model.name, cell.dataset.name, cell.metric.name), cell.key, cell.probes)

    def fits(self, cell: Cell) -> bool:
        return Identity(self.key, self.probes).matches(Identity(cell.key, cell.probes))

    def stored(self, store: Store) -> Outcome | None:
        found = store.find_cell(self.key, self.probes)
        return Outcome.scored(*found) if found else None


def fill(cells: Sequence[tuple[Slot, Cell]], store: Store, compute: Compute) -> Iterator[tuple[Slot, Outcome]]:
    """Score one job's cells into a store, in this process. Each is on disk before the next begins."""
    with Job([cell for _, cell in cells], compute) as job:
        for slot, cell in cells:
            try:
                # Another run, or an earlier try at this job, may have stored it since it was planned.
                if (outcome := slot.stored(store)) is None:
                    result = job.score(cell)
                    outcome = Outcome.scored(store.write_cell(slot.key, slot.probes, result), result)
            except Exception as error:
                outcome = Outcome.of(error, slot.names)
            yield slot, outcome
