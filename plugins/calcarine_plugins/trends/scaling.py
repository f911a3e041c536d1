"""Score against parameters, training data and compute: a slope per tenfold, and a power law.

The models are those of the results folder, or those that Gokce & Schrimpf trained from scratch.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

import calcarine
from calcarine import DataError, Findings, FitContext, NotApplicableError, UnavailableError, UsageError
from calcarine.errors import join_names, suggest
from calcarine.figures import COLOURS, format_interval, format_range, legend, literal, panel_grid, panel_title
from calcarine_plugins.io.roles import TableKeys
from calcarine_plugins.trends import curves
from calcarine_plugins.trends.curves import MIN_SIZES, PolynomialPosterior, SaturatingCurve, fit_curve, regress
from calcarine_plugins.trends.reporting import (
    directions,
    draw_band,
    draw_curve,
    frame_variables,
    interval_text,
    label_log_axis,
    stack_along,
    with_bounds,
)

RESOURCES = {"parameters": "Parameters", "samples": "Training images", "flops": "Training compute (FLOP)"}
RESOURCE_WORDS = {"parameters": "parameters", "samples": "training images", "flops": "compute"}
REGION_WORDS = {"EVC": "early visual cortex", "Behavioral": "behaviour"}
LEADERBOARD_QUESTION = "Do larger models score higher?"
VENTRAL_QUESTION = "Do networks become more like the brain with more parameters, training images or compute?"
MIN_FOR_SLOPE, MIN_FOR_POWER_LAW = 3, 8
# Larger sets come in releases of different sizes, and a weight tag does not say which was used.
TRAINING_IMAGES = {"ImageNet-1k": 1_281_167}
UNTRAINED_OBJECTIVES = ("none", "untrained")
# Pretrained models have a placeholder for their number of samples, and the rest change more than the scale.
UNCONTROLLED = ["pretrained", "untrained", "self_supervised", "adversarial", "ablation"]
# These families learn little from small training sets, so one curve would describe neither them nor the rest.
DATA_HUNGRY = ("convnext", "vit")
USUAL_DATA = ("imagenet", "ecoset")
DEFAULT_METRICS = ("ridge", "pls", "rsa-centred", "rsa")
OVERALL = "overall"
MARKERS = "osD^v"  # with the colours, they name up to 40 models


@dataclass(frozen=True)
class _Law:
    """A line in log10 of a resource, and a power law too if there are enough `points`."""

    points: pd.DataFrame
    line: PolynomialPosterior
    curve: SaturatingCurve | None

    def estimates(self) -> dict[str, np.ndarray]:
        of_curve = self.curve.estimates() if self.curve else dict.fromkeys(("plateau", "exponent"), np.full(3, np.nan))
        return {"per_tenfold": self.line.term(1), **of_curve}

    @property
    def has_plateau(self) -> bool:
        return bool(np.isfinite(self.estimates()["plateau"][0]))


_Laws = dict[tuple[str, str], _Law]  # by what is scored, and by resource


def fit_leaderboard(
    context: FitContext, suite: str = "", metrics: tuple[str, ...] = (), training: Path | None = None
) -> Findings:
    """Fit the overall and region scores against the parameters, data and compute of the trained models.

    Args:
        suite: The suite whose scores are fitted. By default, the one with the most scores.
        metrics: Fit each real dataset instead, under the first of these that has enough models. That is also done
            where no suite has enough.
        training: A table with the column `model` and any of `parameters`, `samples` and `flops`.
    """
    if suite and metrics:
        raise UsageError("Give either suite or metrics: a suite has its own metrics.")
    remedy = f"Score {MIN_FOR_SLOPE} or more trained models of different sizes with `calcarine run`."
    try:
        board = calcarine.load_leaderboard(context.folder)
    except UsageError as error:  # an empty folder is a lack of data, which must not stop the other fits
        raise UnavailableError(f"The results folder has no scores. {remedy}") from error
    is_exact = (board["reduce"].values == "") & (board["precision"].values == "")
    trained = ~np.isin(board["objective"].values, UNTRAINED_OBJECTIVES) & is_exact
    amounts = _amounts(board, training)[trained]

    name, laws = ("", {}) if metrics else _suite_laws(calcarine.load_overall(context.folder), suite, amounts)
    if laws:
        scope, labels, data = f"the suite {name}", {region: "Score" for region, _ in laws}, _variables(laws, "region")
    else:
        chosen, laws = ({}, {}) if suite else _dataset_laws(board, metrics or DEFAULT_METRICS, amounts)
        if not laws:
            raise NotApplicableError(f"Too few models have scores on real datasets. {remedy}")
        scope, labels = "each dataset", {dataset: f"Score ({metric})" for dataset, metric in chosen.items()}
        data = _variables(laws, "dataset").assign_coords(metric=("dataset", np.array(list(chosen.values()), object)))
    if unfitted := [RESOURCE_WORDS[resource] for resource in RESOURCES if not _of_resource(laws, resource)]:
        context.notes.append(f"The models' known {' and '.join(unfitted)} vary too little for a slope.")

    scored = "region" if "region" in data.dims else "dataset"
    points = pd.concat(law.points.assign(**{scored: key[0]}, resource=key[1]) for key, law in laws.items())
    figures = {}
    for resource in _resources(laws):
        caption = (
            f"Scores against {RESOURCE_WORDS[resource]}. Each point is a trained model, and the line is a fit with its "
            "95% band. Titles give the change in score for a tenfold increase, with its 95% interval."
        )
        if any(law.has_plateau for law in _of_resource(laws, resource).values()):
            caption += " A dashed curve is a power law that levels off at the dotted line."
        figures[resource] = _leaderboard_figure(_of_resource(laws, resource), resource, labels), caption
    summary, data = _leaderboard_summary(laws, scope), data.merge(frame_variables(points, "point"))
    credit = "The scores are Calcarine's own, and each dataset's page credits its authors."
    return Findings(
        context.title, summary, data, figures, LEADERBOARD_QUESTION, _leaderboard_answer(laws), data_credit=credit
    )


def _suite_laws(overall: xr.Dataset, suite: str, amounts: pd.DataFrame) -> tuple[str, _Laws]:
    """Fit a suite's overall score and each of its regions. Returns its name too."""
    suites = overall["suite"].values.tolist()
    if suite and suite not in suites:
        raise UsageError(f"The results have no suite {suite!r}. {suggest(suite, suites)}")
    if not suites:
        return "", {}
    overall = overall.sel(model=amounts.index.to_numpy())
    scores = overall["score"].count("model") * (overall["headline"] != "").sum("dataset")
    overall = overall.sel(suite=suite or suites[int(scores.values.argmax())])
    laws = _laws(OVERALL, overall["score"].values, amounts)
    for region in overall["region"].sortby(~overall["region_in_overall"]).values.tolist():
        laws |= _laws(region, overall["region_score"].sel(region=region).values, amounts)
    return overall["suite"].item(), laws


def _dataset_laws(board: xr.Dataset, metrics: tuple[str, ...], amounts: pd.DataFrame) -> tuple[dict[str, str], _Laws]:
    """Fit each real dataset under the first of the metrics that has enough models. Returns those metrics too."""
    board = board.sel(model=amounts.index.to_numpy())
    laws: _Laws = {}
    chosen = {}
    for dataset in board["dataset"].values[~board["simulated"].values]:
        for metric in (name for name in metrics if name in board["metric"].values):
            cells = board.sel(dataset=dataset, metric=metric)
            if fitted := _laws(dataset, cells["score"].where(cells["status"] == "ok").values, amounts):
                laws |= fitted
                chosen[dataset] = metric
                break
    return chosen, laws


def _laws(name: str, scores: np.ndarray, amounts: pd.DataFrame) -> _Laws:
    points = pd.DataFrame({"model": amounts.index, "score": scores})
    laws = {resource: _fit_law(points.assign(amount=amounts[resource].to_numpy())) for resource in RESOURCES}
    return {(name, resource): law for resource, law in laws.items() if law}


def _amounts(board: xr.Dataset, path: Path | None) -> pd.DataFrame:
    """Tabulate each model's resources, from the results and the table at `path`, with NaN where one is unknown."""
    samples = [TRAINING_IMAGES.get(name, np.nan) for name in board["training"].values]
    amounts = pd.DataFrame(
        {"parameters": board["parameters"].values, "samples": samples, "flops": np.nan}, board["model"].values
    )
    if path is None:
        return amounts
    table = TableKeys().read(path, "amounts")
    columns = {name: column for name in RESOURCES if (column := table.find(name)) is not None}
    if (model := table.find("model")) is None or not columns:
        raise DataError(f"{path} needs the column model, and any of {', '.join(RESOURCES)}.")
    stated = pd.DataFrame(table.numbers(list(columns.values())), table.labels(model).tolist(), list(columns))
    if stated.index.has_duplicates:
        raise DataError(f"{path} lists {stated.index[stated.index.duplicated()][0]!r} twice.")
    wrong = ((stated <= 0) | np.isinf(stated)).any(axis=1)
    if wrong.any():
        raise DataError(f"{path}: the amounts of {wrong.idxmax()!r} must be positive. Leave an unknown one empty.")
    if unknown := [name for name in stated.index if name not in amounts.index]:
        raise UsageError(f"{path}: there are no results for {unknown[0]!r}. {suggest(unknown[0], amounts.index)}")
    amounts.update(stated)
    return amounts


def _leaderboard_answer(laws: _Laws) -> str:
    resource = _resources(laws)[0]
    by_score, words = _of_resource(laws, resource), RESOURCE_WORDS[resource]
    slopes = {_in_words(name): law.line.term(1) for name, law in by_score.items()}
    counts = format_range([len(law.points) for law in by_score.values()], "d")
    if OVERALL not in slopes:
        sentences = [f"Among {counts} trained models with more and more {words}, the score {directions(slopes)}."]
    else:
        _, low, high = slope = slopes.pop(OVERALL)
        verdict = "score higher" if low > 0 else "score lower" if high < 0 else "do not score clearly higher or lower"
        sentences = [
            f"Among {len(by_score[OVERALL].points)} trained models, those with ten times the {words} {verdict} "
            f"overall: the change is {interval_text(slope, '+.3f')}.",
            f"By region, uncorrected for their number, the score {directions(slopes)}." if slopes else "",
        ]
    return " ".join(filter(None, [*sentences, "The models differ in more than size, so this shows no cause."]))


def _leaderboard_summary(laws: _Laws, scope: str) -> str:
    plateaus = [_plateaus(_of_resource(laws, resource), resource) for resource in _resources(laws)]
    return (
        f"These are the scores on {scope}, for trained models alone: untrained networks, baselines and models with "
        "reduced layers are left out. A straight line is fitted to the score against the logarithm of the size. A "
        "change is clear if its 95% interval leaves out zero, with no correction for the number of lines. The models "
        f"are no random sample, and some share an architecture.\n\n{' '.join(plateaus)}"
    )


def fit_ventral(context: FitContext, training_data: tuple[str, ...] = ()) -> Findings:
    """Fit scaling laws by region to the models trained on `training_data`, by default ImageNet and Ecoset."""
    table = context.table("ventral-scaling").rows
    rows = table[~table[UNCONTROLLED].any(axis=1)]
    available = {name.casefold(): name for name in rows["training_data"]}
    if unknown := [name for name in training_data if name.casefold() not in available]:
        raise UsageError(f"No model has the training_data {unknown[0]!r}. {suggest(unknown[0], available.values())}")
    usual = [name for name in USUAL_DATA if name in available]
    chosen = [name.casefold() for name in training_data] or usual or list(available)
    rows = rows[rows["training_data"].str.casefold().isin(chosen)]
    kinds = np.where(rows["family"].str.casefold().str.startswith(DATA_HUNGRY), "ConvNeXt and ViT", "Other networks")
    series: dict[str, _Laws] = {}
    for kind, networks in rows.groupby(kinds):
        for (region, scores), resource in product(networks.groupby("region", sort=False), RESOURCES):
            if law := _fit_law(_ventral_points(scores, resource)):
                series.setdefault(kind, {})[region, resource] = law
    if not series:
        raise NotApplicableError("The models do not vary enough in parameters, samples or compute.")

    selection = (
        f"These are imported scores on Brain-Score's public benchmarks, which cannot be compared with Calcarine's. Of "
        f"{table['model'].nunique()} models, {rows['model'].nunique()} were trained from scratch with labels, on "
        f"{' or '.join(available[name] or 'unstated data' for name in chosen)}, and only those are fitted."
    )
    if len(series) > 1:
        selection += " ConvNeXts and vision transformers (ViT) learn little from few images, so they are fitted apart."
    resources = _resources([key for laws in series.values() for key in laws])
    summary = "\n\n".join([selection, *(_ventral_summary(series, resource) for resource in resources)])
    figures = {
        resource: (
            _ventral_figure(series, resource),
            f"Scores on Brain-Score against {RESOURCE_WORDS[resource]}. Points are networks, averaged over training "
            "runs. Dashed lines give the average change for a tenfold increase. Solid curves are power laws with 95% "
            "bands, and a dotted line marks where one has levelled off.",
        )
        for resource in resources
    }
    data = stack_along({kind: _variables(laws, "region") for kind, laws in series.items()}, "networks")
    return Findings(context.title, summary, data, figures, VENTRAL_QUESTION, _ventral_answer(data))


def _ventral_points(rows: pd.DataFrame, resource: str) -> pd.DataFrame:
    """Parameters vary on the whole training sets, and samples within the architectures that had several sizes."""
    if resource == "parameters":
        rows = rows[rows["samples_per_class"].fillna(0) == 0]
    elif resource == "samples":
        rows = rows[rows.groupby(["architecture", "training_data"])["samples"].transform("nunique") >= MIN_SIZES]
    means = rows.groupby(["architecture", "training_data", resource], as_index=False)["score"].mean()
    return means.rename(columns={"architecture": "model", resource: "amount"})


def _ventral_answer(data: xr.Dataset) -> str:
    slopes = data["per_tenfold"].sel(bound="value")
    means = slopes.mean(["networks", "region"]).to_series().sort_values(ascending=False)
    changes = [f"{slope:+.2f} for {RESOURCE_WORDS[resource]}" for resource, slope in means.items()]
    sentences = [f"On average, a tenfold increase changes the score by {join_names(changes)}."]
    if data.sizes["region"] > 1:
        by_region = slopes.mean(["networks", "resource"]).to_series()
        most, least = _in_words(by_region.idxmax()), _in_words(by_region.idxmin())
        sentences.append(f"The change is greatest for {most}, and least for {least}.")
    level = data["plateau"].sel(bound="value").notnull().any(["networks", "region"]).to_series()
    if words := [RESOURCE_WORDS[resource] for resource in level.index[level]]:
        sentences.append(f"Some scores have already levelled off with {join_names(words)}.")
    return " ".join(sentences)


def _ventral_summary(series: dict[str, _Laws], resource: str) -> str:
    by_kind = {kind: _of_resource(laws, resource) for kind, laws in series.items()}
    slopes = [law.line.term(1)[0] for laws in by_kind.values() for law in laws.values()]
    named = {
        _in_words(region) + f" ({kind})" * (len(series) > 1): law
        for kind, laws in by_kind.items()
        for region, law in laws.items()
    }
    return (
        f"Ten times the {RESOURCE_WORDS[resource]} changes the score by {format_range(slopes, '+z.2f')}, depending on "
        f"the region and the networks. {_plateaus(named, resource)}"
    )


def _fit_law(points: pd.DataFrame) -> _Law | None:
    """Fit a table of `model`, `amount` and `score`, or return None if it has too few amounts for a slope."""
    points = points[(points["amount"] > 0) & points["score"].notna()]
    amount, score, models = points["amount"].to_numpy(float), points["score"].to_numpy(), points["model"].to_numpy(str)
    sizes = len(set(amount))
    if sizes < MIN_FOR_SLOPE:
        return None
    groups = models if curves.MIN_POINTS <= len(set(models)) < len(models) else None
    enough = len(points) >= MIN_FOR_POWER_LAW and sizes >= MIN_SIZES
    curve = fit_curve(curves.POWER_LAW, amount, score, groups) if enough else None
    return _Law(points, regress(np.log10(amount), score, batches=groups), curve)


def _of_resource(laws: _Laws, resource: str) -> dict[str, _Law]:
    return {name: law for (name, varied), law in laws.items() if varied == resource}


def _resources(keys: Collection[tuple[str, str]]) -> list[str]:
    return [resource for resource in RESOURCES if any(varied == resource for _, varied in keys)]


def _in_words(region: str) -> str:
    return REGION_WORDS.get(region, region)


def _plateaus(laws: dict[str, _Law], resource: str) -> str:
    """Say which of the scores level off with the resource."""
    if level := [_in_words(name) for name, law in laws.items() if law.has_plateau]:
        return f"The score has levelled off with {RESOURCE_WORDS[resource]} for {join_names(level, len(level))}."
    return f"The data do not show where any score levels off with {RESOURCE_WORDS[resource]}."


def _variables(laws: _Laws, dimension: str) -> xr.Dataset:
    """Make variables of the laws' estimates, along `dimension` and `resource`."""
    parts: dict[str, dict[str, xr.Dataset]] = {}
    for (name, resource), law in laws.items():
        parts.setdefault(name, {})[resource] = with_bounds(**law.estimates()).assign(points=len(law.points))
    return stack_along({name: stack_along(part, "resource") for name, part in parts.items()}, dimension)


def _leaderboard_figure(laws: dict[str, _Law], resource: str, labels: dict[str, str]) -> Figure:
    """Draw each quoted line, and mark each model in the same way throughout. `labels` names each score's axis."""
    figure, places = _grid({name: labels[name] for name in laws}, resource)
    points = pd.concat(law.points for law in laws.values()).sort_values("amount", kind="stable")
    models = points["model"].unique()
    styles = dict(zip(models, cycle(product(MARKERS, COLOURS))))
    for name, law in laws.items():
        axes, span = places[name], np.geomspace(law.points["amount"].min(), law.points["amount"].max())
        draw_band(axes, span, law.line.mean(np.log10(span)), "0.45")
        if law.curve and law.has_plateau:
            draw_curve(axes, law.curve, "0.45", linestyle="--")
        for style, same in law.points.groupby(law.points["model"].map(styles)):
            axes.plot(same["amount"], same["score"], style[0], color=style[1], markersize=5)
        panel_title(axes, f"{_in_words(name)}\n{format_interval(law.line.term(1), '+.3f')}")
        _label_amounts(axes, resource)
    if len(models) <= len(MARKERS) * len(COLOURS):
        marks = [Line2D([], [], linestyle="", marker=marker, color=colour) for marker, colour in styles.values()]
        names = [literal(model[:36]) for model in models]
        columns = 3 if max(map(len, names)) <= 20 else 2
        figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(names) / columns))
        legend(figure, marks, names, loc="outside upper center", ncols=columns)
    return figure


def _ventral_figure(series: dict[str, _Laws], resource: str) -> Figure:
    """Draw each of the `series` in a colour, with its power laws and, dashed, its quoted lines."""
    regions = {region: "Score" for laws in series.values() for region in _of_resource(laws, resource)}
    figure, places = _grid(regions, resource)
    for colour, laws in zip(COLOURS, series.values(), strict=False):
        for region, law in _of_resource(laws, resource).items():
            axes, amount = places[region], law.points["amount"]
            axes.scatter(amount, law.points["score"], 4 if len(amount) > 20 else 14, colour, linewidths=0)
            ends = np.array([amount.min(), amount.max()])
            axes.plot(ends, law.line.mean(np.log10(ends))[:, 0], "--", color=colour, linewidth=0.9)
            if law.curve:
                draw_curve(axes, law.curve, colour)
    for axes in places.values():
        _label_amounts(axes, resource)
    if len(series) > 1:
        lines = [Line2D([], [], color=colour) for colour in COLOURS[: len(series)]]
        legend(figure, lines, map(literal, series), loc="outside upper center", ncols=len(series))
    return figure


def _grid(labels: dict[str, str], resource: str) -> tuple[Figure, dict[str, Axes]]:
    """Make a panel for each score that `labels` gives a y axis, against one resource."""
    figure, grid = panel_grid(len(labels), height=2.3)
    for axes, (name, label) in zip(grid, labels.items(), strict=True):
        axes.set(xscale="log", xlabel=RESOURCES[resource], ylabel=literal(label))
        panel_title(axes, _in_words(name))
    return figure, dict(zip(labels, grid, strict=True))


def _label_amounts(axes: Axes, resource: str) -> None:
    if resource != "flops":  # few readers know the prefixes of such large numbers
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        label_log_axis(axes.xaxis)
