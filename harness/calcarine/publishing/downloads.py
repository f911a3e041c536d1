"""The files that a reader takes away from a site: CSV, netCDF, Markdown, LaTeX and BibTeX."""

import tempfile
from pathlib import Path

import pandas as pd
import xarray as xr

from calcarine.io import inert_csv
from calcarine.publishing.content import SiteContent
from calcarine.publishing.latex import latex_files
from calcarine.results.overall import SCORE_VARIABLES
from calcarine.results.ranks import rank_range_text
from calcarine.results.store import AXES, OPTIONAL_NUMBERS, PUBLISHED_RECORDS, write_netcdf
from calcarine.results.tables import markdown
from calcarine.results.views import APPROXIMATIONS

LABELS = [*AXES, "baseline", *APPROXIMATIONS, "simulated"]
SCORES = ["status", "score", "ci_low", "ci_high", "scale", "direction", "rank", "rank_low", "rank_high", "tie_group"]
DETAILS = ["raw", "ceiling", "ceiling_low", "peers", "peers_ci_low", "peers_ci_high", "best_layer", "reason", "note"]
FACTS = ["parameters", "training", "objective", "species", "region", "method"]
WHOLE_NUMBERS = ("position", "rank_low", "rank_high", "tie_group", "parameters")
MIN_COMPRESSED_BYTES = 2**13  # a smaller array takes less room than the index of its chunks
REGION_COLUMNS = "region_*_REGION"
MEANINGS = {
    "suite": "The named set of datasets and metrics.",
    "model": "The model's name.",
    "dataset": "The dataset's name.",
    "metric": "The metric's name.",
    "other_metric": "The metric that it is set against.",
    "baseline": "True if the model has learned nothing.",
    "reduce": "How the model's layers were pooled or projected. Empty if they were scored whole.",
    "precision": "The lower precision that the model ran in. Empty if it ran exactly.",
    "simulated": "True if a computer generated the data.",
    "status": "ok; outdated, for a score by an earlier method; or not-applicable, unavailable, failed or not-run.",
    "score": "The score that the pages show. Empty if there is none.",
    "ci_low": "The low end of its 95% interval.",
    "ci_high": "The high end of its 95% interval.",
    "scale": "How the score follows from raw (also written r) and the ceiling. A 2 is a square that keeps the sign.",
    "direction": "Whether higher or lower is better. A descriptive or unranked metric ranks nothing.",
    "rank_range": "The rank as the pages show it, such as “1 to 3”: the places that the paired tests allow.",
    "rank_low": "The best of those places: 1 plus the number of models that are shown to be better.",
    "rank_high": "The worst of those places.",
    "position": "The place in the order of the scores. It ignores ties, so report rank_range instead.",
    "tie_group": "The data cannot tell apart any two models of one group. Neighbouring groups may be tied too.",
    "raw": "The metric's own statistic, with no noise ceiling applied.",
    "ceiling": "The noise ceiling. Empty if the data give none.",
    "ceiling_low": "Its lower bound, from each subject against the other subjects.",
    "peers": "The score of the other subjects, taken as a model.",
    "peers_ci_low": "The low end of that score's 95% interval.",
    "peers_ci_high": "The high end of that score's 95% interval.",
    "best_layer": "The layer that most folds chose. It is logits or zero-shot where the model chose among classes.",
    "reason": "Why there is no current score.",
    "note": "Anything that may make the score mislead.",
    "parameters": "The model's number of parameters.",
    "training": "The data that it was trained on.",
    "objective": "How it was trained.",
    "species": "The species that was recorded.",
    "region": "The brain region, or behaviour.",
    "method": "How it was recorded.",
    "pooled_r2": "The share of variance that a regression predicts over all folds together.",
    "depth": "The layer's place in the model, counted from 0.",
    "layer": "The layer's name.",
    "layer_raw": "That layer's own raw score or descriptive value. The best of several is biased upward.",
    "mean_rank": "The model's average place over the suite's datasets and metrics.",
    "coverage": "The share of the scores in the overall score that the model has. It is ranked only with all.",
    "columns": "How many scores make up the overall score.",
    REGION_COLUMNS: "A region's own score, interval and ranks, as in region_score_V4.",
    "verdict": "The suite's outcome in words, in its first row.",
    "kendall_tau": "Kendall's τ between the two metrics' orders of the models, averaged over the real datasets.",
}


def csv_tables(content: SiteContent) -> dict[str, pd.DataFrame]:
    """The tables that have any rows, by the name of their file."""
    marks = {
        "baseline": ("model", [model.baseline for model in content.models]),
        **{name: ("model", content.board[name].values) for name in APPROXIMATIONS},
    }
    scores = content.board.assign_coords(marks).to_dataframe(AXES).reset_index()
    layers = content.layers.reset_coords()[["layer", "layer_raw", "simulated"]].assign_coords(marks)
    layers["status"] = content.board["status"].variable
    curves = layers.to_dataframe([*AXES, "depth"]).reset_index()
    agreement = content.overall["agreement"].to_dataframe("kendall_tau").reset_index()
    tables = {
        "overall.csv": _overall(content, content.overall.assign_coords(marks)),
        "scores.csv": _with_rank_ranges(scores[[*LABELS, *SCORES, *DETAILS, *FACTS, *OPTIONAL_NUMBERS]]),
        "layers.csv": curves.loc[curves["layer"] != "", [*LABELS, "depth", "layer", "layer_raw", "status"]],
        "agreement.csv": agreement[agreement["metric"] != agreement["other_metric"]].dropna(),
    }
    return {name: table for name, table in tables.items() if len(table)}


def column_meanings(table: pd.DataFrame) -> dict[str, str]:
    """A sentence on each column of one of the `csv_tables`. The regions' columns share one."""
    names = (REGION_COLUMNS if name.startswith("region_") else name for name in table.columns)
    return {name: MEANINGS[name] for name in names}


def download_files(content: SiteContent, tables: dict[str, pd.DataFrame]) -> dict[str, bytes]:
    """The content of each file by its path, given the `csv_tables`."""
    meanings = [(name, *column) for name, table in tables.items() for column in column_meanings(table).items()]
    texts = {
        "downloads/leaderboard.md": markdown(content.board, content.overall),
        "downloads/references.bib": content.bibliography.text(),
        "downloads/columns.csv": inert_csv(pd.DataFrame(meanings, columns=["file", "column", "meaning"])),
        **{f"downloads/{name}": inert_csv(table) for name, table in tables.items()},
        **latex_files(content.suites, content.columns, content.bibliography),
    }
    files = {path: text.encode() for path, text in texts.items()} | {
        PUBLISHED_RECORDS: content.bundle,
        "leaderboard.nc": _netcdf(content.board, pack_text=True),
        "downloads/layers.nc": _netcdf(content.layers, pack_text=True),
        "downloads/overall.nc": _netcdf(content.overall),
    }
    for study in content.every_study:
        # A browser names a file from disk by its path, whatever the link asks for.
        files[study.stored] = files[study.download] = _netcdf(study.data)
    return files


def _overall(content: SiteContent, overall: xr.Dataset) -> pd.DataFrame:
    """Each suite from its best model down, with the verdict in its first row. Regions follow, as `region_score_V4`."""
    names = [*SCORE_VARIABLES, "mean_rank", "coverage", "columns", "direction"]
    frame = _with_rank_ranges(overall[names].to_dataframe(["suite", "model"])[["baseline", *APPROXIMATIONS, *names]])
    for place, region in enumerate(overall["region"].values):
        values = {name: overall[f"region_{name}"].values[..., place].ravel() for name in SCORE_VARIABLES}
        part = _with_rank_ranges(pd.DataFrame(values, frame.index))
        frame = frame.join(part.add_prefix("region_").add_suffix(f"_{region}"))
    frame = frame.reset_index().sort_values(["suite", "position", "coverage"], ascending=[True, True, False])
    texts = frame["suite"].map({suite.name: suite.text for suite in content.suites})
    return frame.assign(verdict=texts.where(texts.notna() & ~frame["suite"].duplicated(), ""))


def _with_rank_ranges(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with `rank_range` in place of the strict `rank`, which follows the ends of the range as `position`."""
    ends = zip(frame["rank_low"], frame["rank_high"], strict=True)
    ranged = frame.assign(rank=[rank_range_text(*pair, " to ") for pair in ends])  # a spreadsheet makes "1-3" a date
    ranged.insert(list(frame).index("rank_high") + 1, "position", frame["rank"])
    whole = {name: "Int64" for name in WHOLE_NUMBERS if name in ranged}
    return ranged.rename(columns={"rank": "rank_range"}).astype(whole)


def _netcdf(data: xr.Dataset, pack_text: bool = False) -> bytes:
    """The bytes of a netCDF file. `pack_text` stores large arrays of text as characters, which can be compressed."""
    data = data.copy()
    for name, array in data.data_vars.items():  # old xarray lists these in an order that differs by process
        if coordinates := sorted(str(other) for other in array.coords if other not in array.dims):
            data.variables[name].encoding["coordinates"] = " ".join(coordinates)
        if array.dtype.kind in "fiu" and array.nbytes > MIN_COMPRESSED_BYTES:
            data.variables[name].encoding["zlib"] = True
        elif array.dtype.kind == "O" and array.nbytes > MIN_COMPRESSED_BYTES and pack_text:
            data.variables[name].encoding |= {"dtype": "S1", "zlib": True}
    with tempfile.TemporaryDirectory() as folder:
        write_netcdf(data, Path(folder, "data.nc"))
        return Path(folder, "data.nc").read_bytes()
