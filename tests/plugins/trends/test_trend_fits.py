"""`calcarine trends fit`, on the public tables and on simulated ones."""

import json
import re
import shutil
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import linregress

import calcarine
from calcarine import fit_trends
from calcarine.results.store import Store
from calcarine_plugins.sources import SPECS
from calcarine_plugins.trends.learning import growing_splits
from findings import assert_readable
from published import FACTS, contents, ordinary_results, write_cell, write_study


def store(source, **columns):
    """Write a simulated table in the documented format, as if it had been ingested."""
    (spec,) = (spec for spec in SPECS if spec.name == source)
    rows = pd.DataFrame(columns)
    if "id" in spec.columns and "id" not in rows:
        rows["id"] = rows.index.astype(str)
    table = {"format_version": 1, "source": source, "date": "2026-01-02", "origin": "simulated.csv"}
    table |= {"skipped": {}, "notes": [], "columns": {name: spec.columns[name] for name in rows}}
    table["rows"] = json.loads(rows.to_json(orient="values", date_format="iso", double_precision=15))
    folder = Path("results/sources", source)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "table.json").write_text(json.dumps(table))


def fitted(name, **options):
    result = fit_trends([name], options)[name]
    assert result.status == "ok", result.data.attrs["summary"]
    if json.loads(result.data.attrs["figures"]):
        assert_readable(result.folder)
    return xr.load_dataset(result.folder / "study.nc")


def value(array, **labels):
    return float(array.sel(bound="value", **labels).squeeze())


@pytest.mark.mirrored("trends")
def test_the_151_papers_give_the_published_doubling_times(mirror):
    fit = fitted("neurons")
    assert fit.sizes["paper"] == 151
    assert fit["papers"].to_series().to_dict() == {"electrophysiology": 72, "calcium imaging": 39}
    assert round(value(fit["doubling_years"], technology="electrophysiology"), 3) == 5.125
    assert round(value(fit["doubling_years"], technology="calcium imaging"), 3) == 1.608
    assert "public table, as of 2026-01-19" in fit.attrs["data_credit"] and "from 1990 to 2024" in fit.attrs["summary"]
    assert "every 5.1 years with electrophysiology" in fit.attrs["answer"]
    assert not any(fit["paper_doi"].values) and not any(fit["paper_authors"].values)


@pytest.mark.mirrored("trends")
def test_stevenson_and_kordings_papers_double_in_seven_years(mirror):
    fit = fitted("neurons", sources="neurons-urai", compiled_by="S&K", since="1950", predecessors="none")
    assert (fit["papers"].item(), round(value(fit["doubling_years"]), 3)) == (51, 6.989)


@pytest.mark.mirrored("local/stevenson_tracker.csv")
def test_the_predecessors_rule_on_stevensons_tracker(mirror, cli):
    assert cli("trends", "ingest", "neurons-own", "--from", mirror / "local/stevenson_tracker.csv")[0] == 0
    fit = fitted("neurons", sources="neurons-own", since=1950)
    assert (fit.sizes["paper"], fit["papers"].item(), round(value(fit["doubling_years"]), 4)) == (162, 94, 6.3212)
    assert all(fit["paper_authors"].values)


def public_totals(mirror):
    """What each dataset adds to some of the running totals, by date, read from the public files without Calcarine."""
    openneuro = pd.read_csv(mirror / "trends/openneuro_2025-10-09.tsv", sep="\t", index_col="accession_number")
    openneuro["date"] = pd.to_datetime(openneuro["made_public"], format="%m/%d/%Y")
    hours = pd.read_csv(mirror / "trends/eegdash_dataset_summary.csv", index_col="dataset").query(
        "source == 'openneuro'"
    )
    timed = hours["duration_hours_total"] / (hours["record_modality"].str.count(",") + 1)
    timed["ds005873"] = 11_640
    openneuro = openneuro.assign(one=1, hours=timed, bytes=openneuro["size_gb"] * 2**30).set_index("date")
    dandi = pd.read_csv(mirror / "local/dandi/first_mirrored_2024-10-17.csv", parse_dates=["first_mirrored"])
    summary = pd.read_csv(mirror / "trends/dandiset_summary_2023-12.csv")
    summary = (
        summary.assign(dandiset=summary["identifier"].str[6:].astype(int)).merge(dandi).set_index("first_mirrored")
    )
    fmri = openneuro["modalities"].str.contains("mri_functional|bold", na=False)
    return {
        ("OpenNeuro", "datasets", "all"): openneuro["one"],
        ("OpenNeuro", "subjects", "all"): openneuro["num_subjects"],
        ("OpenNeuro", "bytes", "all"): openneuro["bytes"],
        ("OpenNeuro", "hours", "all"): openneuro["hours"],
        ("OpenNeuro", "datasets", "fMRI"): openneuro["one"].where(fmri),
        ("OpenNeuro", "subjects", "fMRI"): openneuro["num_subjects"].where(fmri),
        ("DANDI", "datasets", "all"): pd.Series(1, dandi["first_mirrored"]),
        ("DANDI", "subjects", "all"): summary["numb_subjects"],
        ("DANDI", "bytes", "all"): summary["num_bytes"],
    }


@pytest.mark.mirrored("trends", "local/dandi")
def test_the_growth_of_the_public_tables_equals_plain_regressions(mirror):
    fit = fitted("open-data")
    counts = fit["year_total"].sel(measure="datasets", growing_modality="all")
    openneuro = counts.sel(growing_archive="OpenNeuro", year=[2018, 2020, 2022, 2024])
    assert openneuro.values.tolist() == [163, 461, 762, 1243]
    dandi = counts.sel(growing_archive="DANDI").dropna("year")
    assert dandi["year"][0] == 2020 and np.diff(dandi, prepend=0).tolist() == [50, 87, 69, 146, 153]
    for (archive, measure, modality), amounts in public_totals(mirror).items():
        ours = fit.sel(growing_archive=archive, measure=measure, growing_modality=modality)
        # Each month's last total, from the month by which a tenth were out to the last whole one.
        monthly = amounts.resample("MS").sum().cumsum().iloc[:-1]
        out = (amounts > 0).resample("MS").sum().cumsum()
        totals = monthly[out.iloc[:-1] >= out.iloc[-1] / 10].to_numpy(float)
        years, early = np.arange(len(totals)) / 12, len(totals) - round(len(totals) / 3)
        assert value(ours["doubling_years"]) == pytest.approx(1 / linregress(years, np.log2(totals)).slope)
        assert value(ours["per_year"]) == pytest.approx(linregress(years, totals).slope)
        for curve, (forth, back) in {"exponential": (np.log, np.exp), "linear": (np.array, np.array)}.items():
            line = linregress(years[:early], forth(totals[:early]))
            error = abs(back(line.intercept + line.slope * years) / totals - 1)[early:].mean()
            assert value(ours["held_out_error"], curve=curve) == pytest.approx(error)

    assert [round(fit[name].item()) for name in ("hours", "hours_low", "hours_high")] == [41_567, 41_567, 41_642]
    assert fit["archive_timed_datasets"].sel(archive="OpenNeuro") == 409
    assert fit["modality_hours"].sum() == pytest.approx(fit["hours"].item())
    assert fit["archive_hours"].sel(archive="DANDI").isnull() and "calcarine trends" not in fit.attrs["summary"]


@pytest.mark.mirrored("trends")
def test_brainscores_complete_models_equal_a_plain_quadratic(mirror):
    fit = fitted("brainscore")
    assert fit.sizes["model"] == 374 and "Of 455" in fit.attrs["summary"]
    nameless = {"trend", "change", "curvature", "model_score", "model_time", "best_so_far"}
    assert set(fit.data_vars) == nameless
    assert "order of submission, not time" in fit.attrs["summary"] and "Sanghavi2020.IT-pls" in fit.attrs["summary"]
    table = pd.read_csv(mirror / "trends/brainscore_2025-05-07.csv", na_values="X").sort_values("model_id")
    scores = table.set_axis(np.arange(1, 456)).filter(regex=r"\.(V1|V2|V4|IT)-pls$").dropna()
    it = scores.filter(like=".IT-").mean(axis=1)
    expected = np.polyval(np.polyfit(it.index, it, 2), fit["time"].values)
    assert fit["trend"].sel(region="IT", bound="value").values == pytest.approx(expected)
    assert fit["best_so_far"].sel(region="IT").values == pytest.approx(np.maximum.accumulate(it.to_numpy()))


def test_model_labelled_counts_wait_until_they_are_accepted():
    years = np.arange(2000.0, 2012)
    store("neurons-own", year=years, neurons=2 ** ((years - 1990) / 3), technology="electrophysiology")
    store("literature", year=[2011.5], neurons=[1e6], technology="electrophysiology", label="model-labelled")
    fit = fitted("neurons", sources="neurons-own,literature")
    assert value(fit["doubling_years"]) == pytest.approx(3) and "until they are accepted: 1" in fit.attrs["summary"]
    assert value(fit["forecast"], year=2020) == pytest.approx(1024)
    assert fitted("neurons", sources="neurons-own,literature", model_labelled=True)["papers"] == 13


def test_hours_add_up_and_grow():
    dates = pd.date_range("2015-01-01", periods=120, freq="MS")
    hours = np.diff(2 ** (np.arange(121) / 24), prepend=0)[:-1]
    store("ieeg", archive="iEEG.org", modality="iEEG", date=dates, hours=hours, lower_bound=np.arange(120) == 0)
    store("collections", id=["a", "a", "b"], archive="Big", modality=["EEG", "fMRI", "MEG"], hours=[1, 2, np.nan])
    fit = fitted("open-data", archives="ieeg,collections")
    assert fit["hours"] == pytest.approx(hours.sum() + 3)
    assert (fit["archive_datasets"].sel(archive="Big"), fit["archive_lower_bound_hours"].sum()) == (2, 1)
    assert fit["modality_hours"].sel(modality="MEG").isnull()
    growth = fit.sel(growing_archive="iEEG.org", growing_modality="all")
    assert value(growth["doubling_years"], measure="hours") == pytest.approx(2, rel=0.02)
    assert value(growth["per_year"], measure="datasets") == pytest.approx(12)
    assert growth["favoured"].sel(measure=["hours", "datasets"]).values.tolist() == ["exponential", "linear"]


def test_hours_that_were_stored_without_their_overlap_get_a_range():
    modalities = ["EEG", "EMG", "EEG + fNIRS", "MEG"]
    store("ieeg", id=[*"aabc"], archive="Lab", modality=modalities, hours=[100, 90, 40, 5])
    fit = fitted("open-data", archives="ieeg")
    assert (fit["hours_low"], fit["hours_high"]) == (125, 235) and "hold 125 to 235 hours" in fit.attrs["summary"]


def test_growth_counts_each_hour_once_and_leaves_out_a_mistyped_year():
    dates = [*pd.date_range("2020", periods=30, freq="MS"), pd.Timestamp("2202-01-01")]
    twice = {"id": np.repeat(range(31), 2).astype(str), "date": np.repeat(dates, 2), "modality": ["EEG", "EMG"] * 31}
    store("ieeg", archive="Lab", hours=[100, 90] * 31, bytes=2e9, **twice)
    fit = fitted("open-data", archives="ieeg")
    rates = fit["per_year"].sel(growing_archive="Lab", growing_modality="all")
    assert value(rates, measure="hours") == pytest.approx(1200)
    for words in ("3,000 to 5,700 hours", "60.0 GB", "in the future: '30'"):
        assert words in fit.attrs["summary"]
    assert "Lab has gained about 12 datasets a year" in fit.attrs["answer"]


def store_twins():
    seconds = np.tile(np.geomspace(30, 1e5, 8), 3)
    feve = 0.7 / (1 + 1000 / seconds) * np.repeat([1, 0.3, 1], 8) + 0.002 * np.random.RandomState(0).randn(24)
    seconds[16:], feve[16:] = seconds[16:] / 1e3, 0.7 / (1 + 1e6 / seconds[16:]) + 0.002 * np.resize([1, -1], 8)
    labels = {
        "region": ["V4", "V4", "IT"],
        "method": ["spikes", "calcium imaging", "calcium imaging"],
        "study": [*"abc"],
    }
    store("twins", seconds=seconds, feve=feve, **{key: np.repeat(values, 8) for key, values in labels.items()})


def test_twins_are_fitted_on_a_subset_and_say_where_no_plateau_is_fixed():
    store_twins()
    fit = fitted("twins", leave_out="v4:Calcium imaging", datasets="none")
    assert fit["point_fitted"].sum() == 16
    assert value(fit["plateau"], region="V4") == pytest.approx(0.7, abs=0.01)
    assert np.isnan(value(fit["plateau"], region="IT"))
    assert re.search(r"In IT.*do not show where the curve levels off", fit.attrs["summary"])
    assert fit.attrs["answer"].endswith("Accuracy has levelled off for V4.")


def test_twins_need_no_ingest_and_mark_what_was_measured_here():
    fit = fitted("twins", model="simulated-v1-truth", datasets="simulated-v1,cowley2023-210325", metric="ols")
    whole = calcarine.score("simulated-v1-truth", "simulated-v1", "ols")["score"].item()
    assert value(fit["measured_explained"], size=8) == pytest.approx(whole)
    assert fit["simulated"].values.tolist() == [True, False]
    assert fit.sizes["point"] == 13 and not fit["point_fitted"].any()
    assert fit["point_feve"].values[[5, -1]] == pytest.approx([0.75**2, 0.727])
    assert "measured by Calcarine itself" in fit.attrs["summary"]
    assert "cowley2023-210325 was unavailable" in fit.attrs["summary"]


def test_ventral_scaling_uses_controlled_models_only():
    sizes = np.geomspace(1e5, 1e9, 10)
    score, names = [*(0.6 - 20 * sizes**-0.4), *[0.9] * 10], [f"net{i}" for i in range(20)]
    labels = {"region": "IT", "family": "ResNet", "training_data": "imagenet", "samples_per_class": 0}
    columns = {"score": score, "parameters": np.tile(sizes, 2), "pretrained": np.arange(20) >= 10}
    store("ventral-scaling", model=names, architecture=names, **columns, **labels)
    fit = fitted("ventral-scaling", training_data="ImageNet")
    assert [value(fit[name]) for name in ("plateau", "exponent")] == pytest.approx([0.6, 0.4], rel=1e-4)


def test_a_scaling_table_with_only_the_needed_columns(cli):
    rows = "".join(f"net{i},Lab2020.{region}-pls,0.{i},1e{i}\n" for i in range(1, 5) for region in ("V4", "IT"))
    Path("mine.csv").write_text(f"model,benchmark,score,parameters\n{rows}")
    assert cli("trends", "ingest", "ventral-scaling", "--from", "mine.csv")[0] == 0
    assert value(fitted("ventral-scaling")["per_tenfold"], region="IT") == pytest.approx(0.1)
    assert cli("trends", "fit", "ventral-scaling", "--set", "training_data=imagent")[0] == 2


def scaled_results():
    facts = FACTS | {f"net{power}": {"parameters": 10**power} for power in range(5, 9)}
    facts["blank"] = {"objective": "untrained"}
    facts["rounded"] = {"parameters": 10**5, "precision": "bfloat16"}
    scores = {f"net{power}": 0.05 * power for power in range(5, 9)} | {"blank": 0.9, "pooled": 0.9, "rounded": 0.9}
    for model, score in scores.items():
        for dataset in ("v4", "toy"):
            write_cell(Path("results"), (model, dataset, "pls"), score, facts=facts)


def test_our_leaderboard_scales_with_what_is_known(cli):
    scaled_results()
    fit = fitted("leaderboard-scaling")
    assert (fit["dataset"].item(), fit["resource"].item(), fit["points"].item()) == ("v4", "parameters", 4)
    assert value(fit["per_tenfold"]) == pytest.approx(0.05) and "do not show where" in fit.attrs["summary"]

    Path("training.csv").write_text("Model;FLOPs\nnet5;1e10\nnet6;1e12\nnet7;1e14\nnet8;\n")
    fit = fitted("leaderboard-scaling", training="training.csv")
    assert value(fit["per_tenfold"], resource="flops") == pytest.approx(0.025)
    Path("training.csv").write_text("model,flops\nnet55,1e10\n")
    status, printed = cli("trends", "fit", "leaderboard-scaling", "--set", "training=training.csv")
    assert status == 2 and "Did you mean 'net5'" in printed


def test_a_suite_scales_on_its_overall_and_region_scores(cli):
    facts = FACTS | {f"net{power}": {"parameters": 10**power} for power in range(5, 9)}
    for power in range(5, 9):
        for dataset, slope in (("v4", 0.05), ("it", -0.01)):
            write_cell(Path("results"), (f"net{power}", dataset, "pls"), 0.2 + slope * power, facts=facts)
    Store("results").write_suite("narrow", ["v4"], ["pls"])
    Store("results").write_suite("wide", ["v4", "it"], ["pls"])
    fit = fitted("leaderboard-scaling")
    slopes = fit["per_tenfold"].sel(bound="value").squeeze().to_series().to_dict()
    assert slopes == pytest.approx({"overall": 0.016, "IT": -0.008, "V4": 0.04})  # of `raw`, which is 0.8 of the score
    assert "score higher overall" in fit.attrs["answer"] and "rises for V4, and falls for IT" in fit.attrs["answer"]
    assert "suite wide" in fit.attrs["summary"] and set(fit["point_model"].values) == {"net5", "net6", "net7", "net8"}
    assert cli("trends", "fit", "leaderboard-scaling", "--set", "suite=wid")[0] == 2


def test_a_learning_curve_ends_at_the_ordinary_score():
    fit = fitted("learning-curve", model="simulated-v1-truth", dataset="simulated-v1", trial_seconds=0.5)
    whole = calcarine.score("simulated-v1-truth", "simulated-v1", "ridge")
    assert fit["explained"].values[-1] == pytest.approx([float(whole[name]) for name in ("score", "ci_low", "ci_high")])
    assert fit["explained"].values[0, 2] < fit["explained"].values[-1, 1] and fit["simulated"]
    repeats = calcarine.load_dataset("simulated-v1").responses.shape[1]
    assert fit["seconds"].values == pytest.approx(fit["stimuli"].values * repeats * 0.5)


def test_growing_training_sets_are_nested_whole_groups():
    groups = np.arange(400) // 2
    plans = growing_splits([calcarine.Split(np.arange(40, 400), np.arange(40))], groups)
    sets = [set(splits[0].train) for splits in plans]
    assert all(smaller < larger for smaller, larger in pairwise(sets)) and len(sets[-1]) == 360
    assert all(row ^ 1 in rows for rows in sets for row in rows)


def test_few_groups_are_added_one_at_a_time():
    groups = np.arange(100) // 10
    plans = growing_splits([calcarine.Split(np.arange(10, 100), np.arange(10))], groups)
    assert [len(splits[0].train) for splits in plans] == [30, 40, 50, 60, 70, 80, 90]
    for end in (30, 90):
        with pytest.raises(calcarine.NotApplicableError, match="needs 9 groups"):
            growing_splits([calcarine.Split(np.arange(10, end), np.arange(10))], groups)


def test_a_fit_without_data_says_what_to_ingest_and_leaves_nothing_stale(cli):
    store("ieeg", archive="iEEG.org", modality="iEEG", hours=[1.0])
    scaled_results()
    assert cli("trends", "fit", "open-data", "--set", "archives=ieeg")[0] == 0
    Path("results/trends/open-data/mine.png").touch()
    Path("results/sources/ieeg/table.json").unlink()
    status, printed = cli("trends", "fit", "open-data", "neurons", "leaderboard-scaling", "--set", "archives=ieeg")
    assert status == 0 and "calcarine trends ingest ieeg" in printed and "Do larger models score higher?" in printed
    for name in ("open-data", "neurons"):
        stored = xr.load_dataset(f"results/trends/{name}/study.nc")
        assert stored.attrs["status"] == "unavailable" and not stored.data_vars
        assert str(Path.cwd()) not in stored.attrs["summary"]
    assert sorted(path.name for path in Path("results/trends/open-data").iterdir()) == ["mine.png", "study.nc"]
    assert cli("trends", "fit", "neurons")[0] == 1


def test_the_site_links_public_tables_and_leaves_out_fits_that_were_not_made():
    ordinary_results(Path("results"))
    store("ieeg", archive="iEEG.org", modality="iEEG", hours=[1.0])
    fitted("open-data", archives="ieeg")
    tables = {"public": {"date": "2025-01-02", "origin": "https://example.org/a?b&c", "pinned": True}}
    tables |= {"mine": {"date": "", "origin": "https://intranet.example.org", "pinned": False}}
    write_study(Path("results"), "trends/linked", tables=json.dumps(tables), summary="One.\n\nTwo.")
    assert fit_trends(["neurons"])["neurons"].status == "unavailable"
    calcarine.publish("results", out="site")
    page = Path("site/trends.html").read_text("utf-8")
    assert (
        "Open data over time" in page and "Neurons" not in page and not Path("site/downloads/trends/neurons").exists()
    )
    page = Path("site/trends/linked.html").read_text("utf-8")
    assert '<a href="https://example.org/a?b&amp;c">public</a> (2025-01-02)' in page and "intranet" not in page
    assert "<p>One.</p>" in page
    # An earlier site may hold such a fit, and dropping that loses nothing.
    shutil.copytree("results/trends/neurons", "site/downloads/trends/neurons")
    calcarine.publish("results", out="site")


@pytest.mark.parametrize(
    "call, message",
    [
        ("trends fit twin", "Did you mean 'twins'"),
        ("trends fit twins --set leave_ou=a", "Did you mean 'leave_out'"),
        ("trends fit twins --set leave_out=d", "No study or method is named 'd'"),
        ("trends fit twins neurons --set since=soon", "since is 'soon'"),
        ("trends fit brainscore --set benchmarks=Lab2020.IT-pl", "Did you mean 'Lab2020.IT-pls'"),
        ("study twins", "Run `calcarine trends fit twins`"),
    ],
)
def test_a_wrong_call_changes_nothing(cli, call, message):
    store_twins()
    store_brainscore()
    before = contents(Path("results"))
    status, printed = cli(*call.split())
    assert status == 2 and message in printed and contents(Path("results")) == before


PLUGIN = """
import calcarine, xarray
from calcarine import FitSpec

def count(context, times: int = 1):
    data = xarray.Dataset({"n": times * len(context.table("twins").rows)})
    return calcarine.Findings(context.title, "Counted.", data)

@calcarine.hookimpl
def calcarine_studies():
    return [FitSpec("broken", lambda context: 1 / 0, title="Broken"), FitSpec("count", count, title="Points")]
"""


def test_a_plugins_fit_runs_although_another_fails(cli):
    store_twins()
    Path("mine.py").write_text(PLUGIN)
    Path("registry.yaml").write_text("plugins: [mine.py]")
    status, printed = cli("trends", "fit", "broken", "count", "--set", "times=2")
    stored = xr.load_dataset("results/trends/count/study.nc")
    assert status == 1 and "ZeroDivisionError" in printed and stored["n"] == 48
    assert json.loads(stored.attrs["tables"])["twins"]["date"] == "2026-01-02"
    assert "count" in cli("list", "fits")[1].split() and "twins" not in cli("list", "studies")[1]


def store_brainscore():
    """The ids do not sort as text, and the dates run against them."""
    status = ["ok"] * 10 + ["failed", "not-run"]
    store(
        "brainscore",
        model_id=[str(i) for i in range(5, 17)],
        model=["<b>best</b>", "best", *["same"] * 10],
        status=status,
        score=[*np.linspace(0.9, 0.99, 10), np.nan, np.nan],
        submitted=pd.date_range("2015-01-01", periods=12, freq="YS")[::-1],
        **{"benchmark": "Lab2020.IT-pls", "region": "IT", "leaf": True},
    )


def test_brainscore_is_fitted_over_dates_where_there_are_some():
    store_brainscore()
    changes = [
        value(fitted("brainscore", benchmarks="Lab2020.IT-pls", over=over)["change"]) for over in (None, "order")
    ]
    assert changes == pytest.approx([-0.09, 0.09], abs=1e-4)


def test_imported_models_are_shown_and_never_ranked():
    calcarine.publish(ordinary_results(Path("results")), out="before")
    store_brainscore()
    fitted("brainscore", benchmarks="Lab2020.IT-pls")
    page = calcarine.publish("results", out="after").read_text(encoding="utf-8")
    ours, imported = page.split('<section class="listing imported"')
    assert imported.count("imported, id ") == 12 and "&lt;b&gt;best" in imported and "<b>best" not in page
    assert ">failed<" in imported and ">no score<" in imported and "as of 2026-01-02" in imported
    assert "rank " not in imported.split("<table")[1] and "0.99" not in ours
    before, after = (contents(Path(site, "downloads")) for site in ("before", "after"))
    assert b"schrimpf2020" in after["references.bib"] and b"schrimpf2020" not in before.pop("references.bib")
    assert before == {name: after[name] for name in before}


def test_an_export_without_ids_is_shown_but_gives_no_trend(cli):
    with zipfile.ZipFile("export.zip", "w") as archive:
        rows = "".join(f"{i},net{i},0.{9 - i}\n" for i in range(1, 9))
        archive.writestr("leaderboard.csv", f"# Generated\n# Dates\nRank,Model,Lab2020.IT-pls\n{rows}9,last,\n")
    ordinary_results(Path("results"))
    assert cli("trends", "ingest", "brainscore", "--from", "export.zip")[0] == 0
    fit = fitted("brainscore", benchmarks="Lab2020.IT-pls")
    assert "trend" not in fit and "No trend was fitted" in fit.attrs["summary"]
    imported = calcarine.publish("results", out="site").read_text("utf-8").split('class="listing imported"')[1]
    assert ">0.800<" in imported and imported.count(">no score<") == 1 and "name:" not in imported
