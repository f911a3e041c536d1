"""The leaderboard as text: one table for each dataset, with models down and metrics across."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

MISSING = {"not-applicable": "n/a", "unavailable": "unavailable", "failed": "failed", "not-run": "not run"}
SCALES = {
    "r2/ceiling": "sign(r) r² / ceiling",
    "raw/ceiling": "raw / ceiling",
    "raw": "raw, with no ceiling",
    "descriptive": "descriptive, not a score",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def dataset_title(cells: xr.Dataset) -> str:
    facts = [str(cells[name].values) for name in ("species", "region", "method")]
    if cells["simulated"] and "simulated" not in facts:
        facts.insert(0, "simulated")
    details = ", ".join(filter(None, facts))
    return f"{cells['dataset'].values} ({details})" if details else str(cells["dataset"].values)


def tables(board: xr.Dataset) -> Iterator[Table]:
    """Real data first. Models are in the order of the first metric; what has no score anywhere is left out."""
    for index in np.argsort(board["simulated"].values, kind="stable"):
        cells = board.isel(dataset=index)
        scored = (cells["status"] == "ok").any("model").values
        if not scored.any():
            continue
        cells = cells.isel(metric=scored, model=(cells["status"] != "not-run").any("metric").values)
        first = cells.isel(metric=0)
        order = first["score"].values * (1 if first["direction"] == "lower" else -1)
        cells = cells.isel(model=np.argsort(order, kind="stable"))

        columns = (cells[name].values for name in ("status", "score", "best_layer"))
        rows = [[str(model), *map(_entry, *row)] for model, *row in zip(cells["model"].values, *columns, strict=True)]
        yield Table(dataset_title(cells), ["model", *map(str, cells["metric"].values)], rows, _notes(cells))


def _entry(status: str, score: float, layer: str) -> str:
    return f"{score:.3f} ({layer})" if status == "ok" else MISSING[status]


def _notes(cells: xr.Dataset) -> list[str]:
    """How each metric is scaled, and what the cells noted."""
    metrics_by_scale: dict[str, list[str]] = {}
    for index, metric in enumerate(cells["metric"].values):
        column = cells.isel(metric=index)
        cell = column.isel(model=int(np.argmax(column["status"].values == "ok")))
        scale = SCALES.get(name := str(cell["scale"].values), name)
        if np.isfinite(cell["ceiling"]):
            scale += f", ceiling {float(cell['ceiling']):.3f}"
        if np.isfinite(cell["ceiling_low"]):
            scale += f" (lower bound {float(cell['ceiling_low']):.3f})"
        if cell["direction"] == "lower":
            scale += "; lower is better"
        metrics_by_scale.setdefault(scale, []).append(str(metric))
    scales = [f"{', '.join(metrics)}: {scale}." for scale, metrics in metrics_by_scale.items()]
    return [*scales, *filter(None, dict.fromkeys(cells["note"].values.ravel()))]


def problems(board: xr.Dataset) -> list[str]:
    """A line for each distinct reason that cells are unavailable or failed, led by what those cells share."""
    by_reason: dict[tuple[str, str], list[tuple[int, ...]]] = {}
    status, reason = board["status"].values, board["reason"].values
    for at in map(tuple, np.argwhere((status == "failed") | (status == "unavailable"))):
        by_reason.setdefault((status[at], reason[at]), []).append(at)
    lines = []
    for (state, why), places in by_reason.items():
        axes = zip(board["status"].dims, zip(*places, strict=True), strict=True)
        names = [list(dict.fromkeys(board[axis].values[list(indices)])) for axis, indices in axes]
        shared = [str(own[0]) for own in names if len(own) == 1] or [", ".join(sorted(names, key=len)[0])]
        lines.append(f"{state}: {' / '.join(shared)} ({len(places)} cell{'s' * (len(places) > 1)}). {why}")
    return lines


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!@])", r"\\\1", " ".join(text.split()))


def markdown(board: xr.Dataset) -> str:
    def row(entries: list[str]) -> str:
        return f"| {' | '.join(map(markdown_text, entries))} |"

    lines = ["# Leaderboard", "", "Each entry is a score, with the layer that most folds chose."]
    for table in tables(board):
        lines += ["", f"## {markdown_text(table.title)}", "", row(table.header), "|---" * len(table.header) + "|"]
        lines += [*map(row, table.rows), "", *(f"- {markdown_text(note)}" for note in table.notes)]
    if missing := problems(board):
        lines += ["", "## Not scored", "", *(f"- {markdown_text(line)}" for line in missing)]
    return "\n".join(lines) + "\n"
