"""Carry out jobs, in this process or on an executor's workers, and record their cells."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from calcarine.compute import Compute
from calcarine.disk import replacing
from calcarine.errors import explain
from calcarine.running.executors import Executor, Ticket
from calcarine.running.job import Cell
from calcarine.running.ledger import Ledger
from calcarine.running.orders import Order, OrderWriter, Report
from calcarine.running.parts import Parts
from calcarine.running.slots import Outcome, Slot, fill
from calcarine.running.workers import Workers

POLL_SECONDS = 0.05


class InProcess:
    def __init__(self, compute: Compute, ledger: Ledger) -> None:
        self.compute, self.ledger = compute, ledger

    def start(self, cells: Sequence[tuple[Slot, Cell]]) -> None:
        for slot, outcome in fill(cells, self.ledger.store, self.compute):
            self.ledger.record(slot.names, outcome)

    def finish(self) -> None:
        """Each job has ended by the time that `start` returns."""

    def close(self) -> None:
        """Nothing outlives this process."""


@dataclass
class _Flight:
    order: Order
    ticket: Ticket
    bar: Any
    tries: int = 1


class OnWorkers:
    def __init__(self, workers: Workers, parts: Parts, ledger: Ledger) -> None:
        self.workers, self.ledger, self.store, self.progress = workers, ledger, ledger.store, parts.compute.progress
        self.orders = OrderWriter(parts, workers.plugins, self.store.folder, workers.device, workers.memory)
        self.flights: list[_Flight] = []
        self._executor: Executor | None = None

    @property
    def executor(self) -> Executor:
        """Opened by the first job, so that a run with nothing to do needs no cluster."""
        self._executor = self._executor or self.workers.open(self.store.folder)
        return self._executor

    def start(self, cells: Sequence[tuple[Slot, Cell]]) -> None:
        self._wait_until_at_most(self.workers.jobs - 1)
        order = self.orders.write([slot for slot, _ in cells])
        ticket = self.executor.submit(order)
        bar = self.progress.add_task(order.label, total=None) if self.progress else None
        self.flights.append(_Flight(order, ticket, bar))

    def finish(self) -> None:
        self._wait_until_at_most(0)

    def close(self) -> None:
        """Cancel the outstanding jobs, and record the cells that they had stored."""
        if self._executor:
            self._executor.close()
        for flight in self.flights:
            for slot in flight.order.slots:
                if found := slot.stored(self.store):
                    self.ledger.record(slot.names, found)

    def _wait_until_at_most(self, count: int) -> None:
        while True:
            for flight in [flight for flight in self.flights if flight.ticket.done()]:
                self._land(flight)
            if len(self.flights) <= count:
                return
            time.sleep(POLL_SECONDS)

    def _land(self, flight: _Flight) -> None:
        try:
            report = flight.ticket.result()
        except Exception as error:
            if flight.tries < self.executor.tries:
                flight.ticket, flight.tries = self.executor.submit(flight.order), flight.tries + 1
                return
            lost = Outcome("failed", f"The worker was lost, perhaps for want of memory or time. {explain(error)}")
            report = Report([lost] * len(flight.order.slots))
        for cell, content in report.files.items():
            with replacing(self.store.folder / cell) as scratch:
                scratch.write_bytes(content)
        unseen = Outcome("failed", f"The worker's result is not in {self.store.folder}. Is that folder shared with it?")
        for slot, outcome in zip(flight.order.slots, report.outcomes, strict=True):
            # Only what can be read here counts as scored, and that includes what a lost worker had finished.
            self.ledger.record(slot.names, slot.stored(self.store) or (unseen if outcome.status == "ok" else outcome))
        self.flights.remove(flight)
        if self.progress:
            self.progress.remove_task(flight.bar)
