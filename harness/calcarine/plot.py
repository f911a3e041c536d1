"""Figures for a paper, at a journal's column width and in colours that are safe for colour blindness (docs/figures.md).

Each function returns a matplotlib figure, to be edited or saved with `savefig`. They share these parameters:

- `folder`: A results folder, a site, "published", a leaderboard, or results of `calcarine.score`: one, a list, or a
  dictionary of them by the names that their models are to have.
- `models`, `datasets`, `metrics`: Draw only these, by name. Ranks are still those among all models.
- `width`: "single" (89 mm), "double" (183 mm) or a number of inches; by default "single" for a single panel.
"""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from calcarine.catalog.registry import named_numbers
from calcarine.contract.specs import LOGITS, STORED_CHOICES, ZERO_SHOT
from calcarine.errors import UsageError, join_names, suggest
from calcarine.figures import PaperFigure
from calcarine.io import natural_key
from calcarine.publishing.drawing import (
    BLUE,
    FONT_SIZE,
    GREY,
    ORANGE,
    SMALL_FONT_SIZE,
    Curve,
    Dot,
    Width,
    add_legend,
    blank_figure,
    draw_curve,
    draw_dot,
    drawn_text,
    figure_width,
    key_dot,
    label_panel,
    labelled_lines,
    line_panels,
    name_rows,
    row_panels,
    rows_height,
    shortened,
    styled,
    write_beside,
)
from calcarine.results.analysis_tables import by_region, in_columns, part_labels
from calcarine.results.comparison import CURVE_VARIABLES, compare_scores
from calcarine.results.merge import BORROWED
from calcarine.results.overall import NOT_RANKED
from calcarine.results.score_sets import Choice, Source, open_scores
from calcarine.results.store import AXES, Record
from calcarine.results.tables import simulated_label
from calcarine.results.views import (
    BoardView,
    CellView,
    ColumnView,
    Verdict,
    counted,
    grouped,
    marked_name,
    model_label,
    verdicts,
)
from calcarine.scoring.intervals import LEVEL

__all__ = ["categories", "compare", "layers", "partition", "scores", "sweep", "time"]

MAX_NAMED_TICKS = 20
_OF_CHOICES = [[LOGITS], [ZERO_SHOT], [STORED_CHOICES]]
_EACH = "Each dataset, on its own scale", "score"
_RAW = "Score, with no ceiling"


def scores(
    folder: Source = "results",
    *,
    models: Choice = None,
    datasets: Choice = None,
    metrics: Choice = None,
    suite: str | None = None,
    width: Width = None,
) -> PaperFigure:
    """Draw each model's score with its 95% interval, its range of ranks and the ceiling.

    If the scores are of a suite, the panels are its overall score and its regions; `suite` chooses among several.
    Otherwise, or if `datasets` or `metrics` are named, there is a panel for each dataset and metric.
    """
    chosen = open_scores(folder).select(models, datasets, metrics)
    scored, (board, overall) = chosen.scored(), chosen.boards()
    names = {cell[0] for cell in scored}
    is_whole = {cell[1:] for cell in chosen.records} >= {cell[1:] for cell in chosen.all_records if cell[0] in names}
    if suite is not None and (datasets or metrics):
        raise UsageError("A suite's overall score is of all its datasets, so give suite, or datasets and metrics.")
    verdict = _verdict(overall, suite, names) if suite or (is_whole and not (datasets or metrics)) else None
    panels = _suite_panels(verdict) if verdict else _column_panels(board, {cell[1:] for cell in scored}, bool(metrics))

    shown = [{cell.model: cell for cell in panel.cells if cell.score and cell.model.name in names} for panel in panels]
    panels, shown = [panel for panel, cells in zip(panels, shown, strict=True) if cells], [*filter(None, shown)]
    first_seen = {model: None for cells in shown for model in sorted(cells, key=lambda model: cells[model].rank)}
    rows = {model: row for row, model in enumerate(first_seen)}
    borrowed = {cell[0] for cell, record in scored.items() if record.time == BORROWED}
    figure, grid = row_panels([model.short_label for model in rows], len(panels), width)
    for axes, panel, cells in zip(grid, panels, shown, strict=True):
        for model, cell in cells.items():
            assert cell.score
            colour = GREY if model.baseline else ORANGE if borrowed and model.name not in borrowed else BLUE
            dot = Dot(cell.score.value, cell.score.low, cell.score.high, colour, not cell.values["rank_low"] > 1)
            draw_dot(axes, rows[model], dot._replace(marker="D" if cell.zero_shot else "s" if model.baseline else "o"))
            if cell.n_scored > 1:
                write_beside(axes, rows[model], cell.ranks.replace("-", "\N{EN DASH}"))
        if any(cell.ranks and cell.n_scored > 1 for cell in cells.values()):
            write_beside(axes, -0.9, "rank", va="bottom")
        _draw_limits(axes, panel.column)
        label_panel(axes, panel.title, panel.quantity)

    cells_shown = [cell for cells in shown for cell in cells.values()]
    key = {}
    if any(cell.ranks and cell.n_scored > 1 for cell in cells_shown):
        key = {"No model is shown to be better": key_dot(BLUE), "Another is better": key_dot(BLUE, filled=False)}
    if any(model.baseline for model in rows):
        key["Baseline"] = key_dot(GREY, filled=False, marker="s")
    if any(cell.zero_shot for cell in cells_shown):
        key["Zero-shot"] = key_dot(BLUE, filled=False, marker="D")
    if borrowed and any(model.name not in borrowed and not model.baseline for model in rows):
        key["Scored here"] = Line2D([], [], color=ORANGE)
    add_legend(figure, key | labelled_lines(grid))
    return figure


class _ScorePanel(NamedTuple):
    title: str
    quantity: str
    cells: Iterable[CellView]
    column: ColumnView | None = None


def _verdict(overall: xr.Dataset, suite: str | None, models: set[str]) -> Verdict | None:
    """The suite's verdict or, by default, the widest in which one of the `models` has a score."""

    def has_scores(verdict: Verdict) -> bool:
        standings = (standing for model, standing in verdict.standings.items() if model.name in models)
        return any(cell.score for standing in standings for cell in standing.regions)

    candidates = list(filter(has_scores, verdicts(overall)))
    if suite is None:
        return max(candidates, key=lambda verdict: verdict.n_columns, default=None)
    by_name = {name: verdict for verdict in candidates for name in verdict.suites}
    if suite not in by_name:
        raise UsageError(f"There are no scores on a suite {suite!r}. {suggest(suite, by_name)}")
    return by_name[suite]


def _suite_panels(verdict: Verdict) -> list[_ScorePanel]:
    standings, quantity = verdict.standings.values(), _RAW
    regions = [
        _ScorePanel(region, quantity, [standing.regions[place] for standing in standings])
        for place, region in enumerate(verdict.regions.values())
    ]
    if len(regions) - len(verdict.beside) == 1:  # its score is the overall score
        return regions
    return [_ScorePanel("Overall", quantity, [standing.overall for standing in standings]), *regions]


def _column_panels(board: xr.Dataset, chosen: set[tuple[str, ...]], with_descriptive: bool) -> list[_ScorePanel]:
    columns = [column for column in BoardView(board).columns if (column.dataset.name, column.metric.name) in chosen]
    if not with_descriptive:
        columns = [column for column in columns if column.direction != "descriptive"] or columns
    return [
        _ScorePanel(f"{column.dataset.title}, {column.metric.name}", _quantity(column), column.in_order, column)
        for column in columns
    ]


def _quantity(column: ColumnView) -> str:
    if column.direction in NOT_RANKED:
        return "Value"
    scale = column.scale.removeprefix("raw, with ")
    return f"Score ({scale}{'; lower is better' * (column.direction == 'lower')})"


def _draw_limits(axes: Axes, column: ColumnView | None) -> None:
    """The ceiling, which a score that has one is relative to, and the other subjects' score."""
    if column is None:
        return
    if math.isfinite(column.in_order[0].values["ceiling"]):
        axes.axvline(1, color="black", linestyle="--", linewidth=0.7, label="Noise ceiling")
    if peers := column.peers:
        axes.axvspan(peers.low, peers.high, color="0.9", linewidth=0, zorder=0)
        axes.axvline(peers.value, color=GREY, linestyle=":", linewidth=0.9, label="Other subjects")


def layers(
    folder: Source = "results",
    *,
    models: Choice = None,
    datasets: Choice = None,
    metrics: Choice = None,
    width: Width = None,
) -> PaperFigure:
    """Draw a panel for each model, with a curve for each brain region of every layer's `raw` and its 95% interval.

    Each dataset enters under its headline metric, unless `metrics` are named. A region's curve is the mean of its
    datasets. So are the ends of its band, which errs on the wide side.
    """
    chosen = open_scores(folder).select(models, datasets, metrics)
    records = sorted((chosen if metrics else chosen.headlines()).scored().values(), key=_in_natural_order)
    # A model's choices come from its outputs, which have no place among its layers.
    records = [record for record in records if record.summary["layers"] not in _OF_CHOICES] or records
    # Descriptive values are on scales of their own, which would flatten the scores.
    records = [record for record in records if not _is_descriptive(record)] or records
    by_model = grouped((model_label(record), record) for record in records)
    depths = {model: _layer_order(own) for model, own in by_model.items()}
    by_model = {model: own for model, own in by_model.items() if len(depths[model]) > 1} or by_model
    panels = {model: _layer_curves(own, depths[model]) for model, own in by_model.items()}
    figure, grid = line_panels(panels, width, height=2.1, marker="o", sharey=True)
    for axes, model in zip(grid, panels, strict=True):
        ticks = range(0, len(depths[model]), math.ceil(len(depths[model]) / MAX_NAMED_TICKS))
        labels = [drawn_text(shortened(depths[model][tick], 24)) for tick in ticks]
        slant: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor", "size": SMALL_FONT_SIZE}
        axes.set_xticks(ticks, labels, **(slant if len(labels) * max(map(len, labels)) > 24 else {}))
        label_panel(axes, model, "Layer", "Value" if _is_descriptive(records[0]) else _RAW)
    add_legend(figure, labelled_lines(grid))
    return figure


def _is_descriptive(record: Record) -> bool:
    return record.descriptions["metric"]["direction"] == "descriptive"


def _layer_order(records: list[Record]) -> list[str]:
    longest_first = sorted((record.summary["layers"] for record in records), key=len, reverse=True)
    return list(dict.fromkeys(layer for names in longest_first for layer in names))


def _layer_curves(records: list[Record], order: list[str]) -> dict[str, Curve]:
    def curve_key(record: Record) -> tuple[str, str, tuple[str, ...]]:
        facts = record.descriptions["dataset"]
        region = simulated_label(facts.get("region") or record.names[1], facts.get("simulated", False))
        return region, record.names[2], tuple(record.summary["layers"])

    curves = {}
    for (region, metric, names), members in grouped((curve_key(record), record) for record in records).items():
        arrays = [
            np.mean([np.array(record.summary.get(key) or [None] * len(names), float) for record in members], axis=0)
            for key in ("layer_raw", "layer_ci_low", "layer_ci_high")
        ]
        label = f"{region}, {metric}" + f" ({counted(len(members), 'dataset')})" * (len(members) > 1)
        label = f"{label}, on {members[0].names[1]}" if label in curves else label
        curves[label] = Curve(np.array([order.index(name) for name in names]), *arrays)
    return dict(sorted(curves.items(), key=lambda item: natural_key(item[0])))


def time(
    folder: Source = "results",
    *,
    models: Choice = None,
    datasets: Choice = None,
    metrics: Choice = None,
    width: Width = None,
) -> PaperFigure:
    """Draw each model's `raw_by_time` with its band, under the ceiling, for every dataset that has a time axis."""
    chosen = open_scores(folder).select(models, datasets, metrics)
    panels: dict[str, dict[str, Curve]] = {}
    ceilings = {}
    for record in sorted(chosen.scored().values(), key=_in_natural_order):
        if (cell := chosen.curves(record)) is not None:
            title = f"{_dataset_label(record)}, {record.names[2]}"
            arrays = (cell[name].values for name in ("time", "raw_by_time", "raw_band_low", "raw_band_high"))
            panels.setdefault(title, {})[model_label(record)] = Curve(*arrays)
            # The ceiling of a regression is a share of variance, and its root is the best correlation.
            is_squared = record.summary["scale"] == "r2/ceiling"
            ceilings[title] = cell["time"].values, cell["ceiling_by_time"].values ** (0.5 if is_squared else 1)
    if not panels:
        raise UsageError(
            f"No score in {chosen.name} has a curve over time. That takes responses with a `time` axis and no "
            "`window`, scored here: a published site holds no curves."
        )
    figure, grid = line_panels(panels, width)
    for axes, title in zip(grid, panels, strict=True):
        if np.isfinite(ceilings[title][1]).any():
            axes.plot(*ceilings[title], color="black", linestyle="--", linewidth=0.7, label="Noise ceiling")
        axes.axhline(0, color=GREY, linewidth=0.5, zorder=0)
        label_panel(axes, title, "Time", "Raw score")
    add_legend(figure, labelled_lines(grid))
    return figure


def sweep(
    folder: Source = "results",
    *,
    by: str | None = None,
    models: Choice = None,
    datasets: Choice = None,
    metrics: Choice = None,
    width: Width = None,
) -> PaperFigure:
    """Draw the score and its 95% interval against a sweep's value, with a panel for each dataset and metric.

    `by` names the value, such as "epoch", if there are several. It is read from a sweep of the registry or else from
    the models' names, as in `mine-epoch10`. Each dataset is under its headline metric, unless `metrics` are named.
    """
    chosen = open_scores(folder).select(models, datasets, metrics)
    records = sorted(chosen.scored().values(), key=_in_natural_order)
    keys = {key for record in records for axis in AXES for key in record.descriptions[axis].get("sweep_values", {})}
    if by is None and len(keys) != 1:
        known = f"The sweeps have {join_names(sorted(keys))}." if keys else "No score is of a sweep."
        raise UsageError(f"Say what to draw the scores against, as in by='epoch' or --by epoch. {known}")
    by = by or min(keys)
    if not (metrics or any(by in record.descriptions["metric"].get("sweep_values", {}) for record in records)):
        records = sorted(chosen.headlines().scored().values(), key=_in_natural_order)
    points = [(record, *point) for record in records if (point := _sweep_point(record, by, by not in keys))]
    if not points:
        raise UsageError(
            f"No score in {chosen.name} has a value of {by!r}. {suggest(by, keys) if keys else ''}".strip()
        )

    values = list(dict.fromkeys(value for _, _, value in points))
    is_numeric = not any(isinstance(value, str) for value in values)
    view = {(column.dataset.name, column.metric.name): column for column in BoardView(chosen.boards()[0]).columns}
    facts = grouped((names[0], record.descriptions["model"]) for record, names, _ in points)
    rows: dict[tuple[str, str], dict[str, list[list[Any]]]] = {}
    for record, (model, dataset, metric), value in points:
        panel = f"{dataset}, {metric}", _quantity(view[record.names[1:]])
        numbers = [
            value if is_numeric else values.index(value),
            *map(record.summary.get, ("score", "ci_low", "ci_high")),
        ]
        rows.setdefault(panel, {}).setdefault(marked_name(model, *facts[model]), []).append(numbers)
    panels = {
        panel: {model: Curve(*np.array(sorted(line, key=lambda row: row[0]), float).T) for model, line in lines.items()}
        for panel, lines in rows.items()
    }
    figure, grid = line_panels(panels, width, marker="o")
    for axes, (title, quantity) in zip(grid, panels, strict=True):
        if not is_numeric:
            axes.set_xticks(
                range(len(values)), [drawn_text(shortened(str(value), 24)) for value in values], rotation=30, ha="right"
            )
        elif _is_geometric(np.array(values, float)):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
        elif all(float(value).is_integer() for value in values):
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        label_panel(axes, title, by.replace("_", " ").capitalize(), quantity)
    add_legend(figure, labelled_lines(grid))
    return figure


def _sweep_point(record: Record, key: str, from_name: bool) -> tuple[list[str], float | str] | None:
    """The record's names with the swept one in the form that its line shares, and its value."""
    names = [record.names[0], _dataset_label(record), record.names[2]]
    if from_name:
        if (value := named_numbers(names[0]).get(key.lower())) is None:
            return None
        pattern = rf"[-_ ]?{re.escape(key)}[-_= ]?[0-9]+(\.[0-9]+)?(e-[0-9]+)?"
        return [re.sub(pattern, "", names[0], count=1, flags=re.IGNORECASE) or "model", *names[1:]], value
    for place, axis in enumerate(AXES):
        facts = record.descriptions[axis]
        if key in (values := facts.get("sweep_values", {})):
            others = [f"{name} {other}".removesuffix(".0") for name, other in values.items() if name != key]
            if facts.get("entry", record.names[place]) != record.names[place]:  # one region of several
                others.append(facts["region"])
            names[place] = ", ".join([simulated_label(facts["sweep"], facts.get("simulated", False)), *others])
            return names, values[key]
    return None


def _is_geometric(values: np.ndarray) -> bool:
    """Whether the values span a factor of 50, and are spaced more evenly on a logarithmic axis."""
    values = np.unique(values)
    if len(values) < 3 or values[0] <= 0 or values[-1] < 50 * values[0]:
        return False
    steps, log_steps = np.diff(values), np.diff(np.log(values))
    return bool(log_steps.max() / log_steps.sum() < steps.max() / steps.sum())


def compare(
    first: Any,
    second: Any = None,
    folder: Source | None = None,
    *,
    datasets: Choice = None,
    metrics: Choice = None,
    width: Width = None,
) -> PaperFigure:
    """Draw the paired differences between two models, with their 95% intervals.

    `first` and `second` are results or names in `folder`, as for `calcarine.compare`. Or give only what that returned.
    A filled dot differs from zero after Holm's correction, over the regions or over the datasets and metrics.
    """
    if second is not None:
        first = compare_scores(first, second, folder)
    comparison = _require(first, "comparison", "compare")
    columns, names = in_columns(comparison), [comparison.attrs[f"{side}_model"] for side in ("first", "second")]
    for axis, choice in (("dataset", datasets), ("metric", metrics)):
        labels, wanted = columns[axis].values.tolist(), [choice] if isinstance(choice, str) else list(choice or ())
        if unknown := [name for name in wanted if name not in labels]:
            raise UsageError(f"The two models share no {axis} {unknown[0]!r}. {suggest(unknown[0], labels)}")
        columns = columns.sel({axis: wanted or labels})

    panels = {} if datasets or metrics or "suite" not in columns.dims else _suite_differences(columns)
    panels[_EACH], curves = {}, {}
    for dataset, metric in np.argwhere(np.isfinite(columns["difference"].values)):
        cell = columns.isel(dataset=dataset, metric=metric)
        label = f"{simulated_label(cell['dataset'].item(), cell['simulated'].item())}, {cell['metric'].item()}"
        panels[_EACH][label] = _difference(cell, "", "p_adjusted")
        if "time" in comparison.dims:
            place = {axis: cell[axis].item() for axis in ("dataset", "metric") if axis in comparison.dims}
            band = comparison[list(CURVE_VARIABLES)].sel(place).dropna("time", how="all")
            if band.sizes["time"]:
                curves[label] = Curve(*(band[name].values for name in ("time", *CURVE_VARIABLES)))
    if not panels[_EACH]:
        raise UsageError("The two models have no scores to compare on those datasets and metrics.")
    return _differences(panels, curves, names, width)


def _difference(cell: xr.Dataset, prefix: str, deciding: str) -> Dot:
    value, low, high = (cell[prefix + name].item() for name in ("difference", "ci_low", "ci_high"))
    return Dot(value, low, high, filled=cell[prefix + deciding].item() < 1 - LEVEL)


def _suite_differences(comparison: xr.Dataset) -> dict[tuple[str, str], dict[str, Dot]]:
    """A panel for the suite with the most regions, by its title and quantity."""
    suite = comparison.isel(suite=int(comparison["region_difference"].count("region").values.argmax()))
    dots = {"Overall": _difference(suite, "overall_", "p_value")}
    for region in suite["region"].values.tolist():
        dots[region] = _difference(suite.sel(region=region), "region_", "p_adjusted")
    tested = {row: dot for row, dot in dots.items() if math.isfinite(dot.value)}
    return {(f"The suite {suite['suite'].item()}", "raw score"): tested}


def _differences(
    panels: dict[tuple[str, str], dict[str, Dot]], curves: dict[str, Curve], names: list[str], width: Width
) -> PaperFigure:
    heights = [rows_height([*dots]) for dots in panels.values()] + [1.2] * len(curves)
    figure = blank_figure(figure_width(width, 1), sum(heights) + 0.58 * len(heights) + 0.2)
    grid = styled(figure.subplots(len(heights), squeeze=False, height_ratios=heights))
    figure.suptitle(drawn_text(f"{names[0]} \N{MINUS SIGN} {names[1]}", figure.get_figwidth()), size=FONT_SIZE + 1)
    for axes, ((title, quantity), dots) in zip(grid, panels.items(), strict=False):
        name_rows(axes, list(dots))
        for row, dot in enumerate(dots.values()):
            draw_dot(axes, row, dot)
        axes.axvline(0, color="black", linewidth=0.6)
        label_panel(axes, title if len(panels) > 1 else "", f"Difference in {quantity}")
    for axes, (title, curve) in zip(grid[len(panels) :], curves.items(), strict=True):
        draw_curve(axes, curve, color=BLUE)
        axes.axhline(0, color="black", linewidth=0.6)
        label_panel(axes, title, "Time", "Difference in raw score")
    add_legend(figure, {"Differs, after Holm's correction": key_dot(BLUE), "Tied": key_dot(BLUE, filled=False)})
    return figure


def partition(result: xr.Dataset, *, width: Width = None) -> PaperFigure:
    """Draw what `calcarine.partition` returned: the unique, shared and joint variance, with their 95% intervals."""
    regions = by_region(_require(result, "partition", "partition"))
    colours = {"unique_a": BLUE, "shared": GREY, "unique_b": ORANGE, "joint": "black"}
    figure, grid = row_panels([part_labels(result)[name] for name in colours], len(regions), width)
    for axes, (title, part) in zip(grid, regions.items(), strict=True):
        for row, (name, colour) in enumerate(colours.items()):
            value, low, high = (part[name + end].item() for end in ("", "_ci_low", "_ci_high"))
            draw_dot(axes, row, Dot(value, low, high, colour))
        axes.axvline(0, color="black", linewidth=0.6)
        label_panel(axes, title, "Held-out R²")
    return figure


def categories(result: xr.Dataset, *, width: Width = None) -> PaperFigure:
    """Draw what `calcarine.by_category` returned: each category's score with its 95% interval and its ceiling."""
    regions = by_region(_require(result, "categories", "by_category"))
    has_ceiling = bool(result["ceiling"].notnull().any())
    figure, grid = row_panels(result["category"].values.tolist(), len(regions), width)
    for axes, (title, part) in zip(grid, regions.items(), strict=True):
        for row, numbers in enumerate(part.to_dataframe().itertuples()):
            draw_dot(axes, row, Dot(numbers.score, numbers.ci_low, numbers.ci_high))
            write_beside(axes, row, f"{numbers.stimuli:,}")
        write_beside(axes, -0.9, "stimuli", va="bottom")
        if has_ceiling:
            style: dict[str, Any] = {"color": "black", "markersize": 6, "markeredgewidth": 0.9}
            axes.plot(part["ceiling"].values, range(part.sizes["category"]), "|", label="Noise ceiling", **style)
        axes.axvline(0, color=GREY, linewidth=0.5, zorder=0)
        label_panel(
            axes, f"{result.attrs['of_model']} on {title}, {result.attrs['metric']}", "Score within the category"
        )
    add_legend(figure, labelled_lines(grid))
    return figure


def _require(result: Any, analysis: str, function: str) -> xr.Dataset:
    if not (isinstance(result, xr.Dataset) and result.attrs.get("analysis") == analysis):
        raise UsageError(f"This figure draws what calcarine.{function} returns, and this is not such a result.")
    return result


def _in_natural_order(record: Record) -> list[Any]:
    return [natural_key(name) for name in record.names]


def _dataset_label(record: Record) -> str:
    return simulated_label(record.names[1], record.descriptions["dataset"].get("simulated", False))
