"""The command line: runs, statuses, exit codes, downloads and the cache."""

import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import calcarine
from calcarine import DataError, RemoteFile, UnavailableError
from calcarine.disk import features_folder, lock_of
from support import serving

SMALL = """
models:
  tiny: {use: pixels, size: 8}
datasets:
  small: {use: simulated-v1, stimuli: 40}
suites:
  small: {models: [tiny], datasets: [small], metrics: [ridge]}
"""
FAULTY = """
import calcarine

def model():
    raise RuntimeError("no such luck")

class Metric(calcarine.EncodingMetric):
    def predict(self, layer, fold):
        return fold.responses

@calcarine.hookimpl
def calcarine_models():
    return [calcarine.ModelSpec("faulty-model", model)]

@calcarine.hookimpl
def calcarine_metrics():
    return [calcarine.MetricSpec("faulty-metric", Metric)]
"""


@pytest.fixture(autouse=True)
def small_registry():
    Path("registry.yaml").write_text(SMALL)


@pytest.mark.parametrize("arguments", [["list"], ["--help"], ["run", "--help"], ["cache", "size"], ["show"]])
def test_light_commands_import_no_torch(cli, arguments):
    if arguments == ["show"]:
        cli("run", "--suite=small")
    command = [sys.executable, "-X", "importtime", "-m", "calcarine", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "calcarine.cli" in imports and "torch" not in imports


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "2000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)]
)
def test_the_command_shortens_spin_waits_unless_the_user_has_chosen(cli, monkeypatch, given, expected):
    others = {name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    monkeypatch.setattr(os, "environ", others | given)
    cli("--help")
    assert os.environ.get("GOMP_SPINCOUNT") == expected


def test_the_version_is_printed(cli):
    assert cli("--version") == (0, f"calcarine {version('calcarine')}\n")


def test_a_listing_shortens_long_lists(cli):
    Path("registry.yaml").write_text("models: {mine: {use: resnet18, layers: [a, b], region_layers: {V4: a}}}")
    printed = cli("list", "models")[1]
    assert "layers: 16 from layer1.0 to layer4.2" in printed and "layers: [a, b], region_layers: {V4: a}" in printed


def test_summaries_are_listed_only_on_request(cli):
    assert "Summaries" not in cli("list")[1]
    assert "spectrum" in cli("list", "summaries")[1]


def test_a_run_writes_a_leaderboard_that_plain_xarray_reads(cli):
    status, printed = cli("run", "--suite=small", "--metric=ridge", "--metric=rsa")
    assert status == 0 and "small (simulated, V1)" in printed and "2 scored" in printed
    with xr.open_dataset("results/leaderboard.nc") as board, xr.open_dataset("results/layers.nc") as layers:
        names = {
            "score",
            "raw",
            "scale",
            "ceiling",
            "ceiling_low",
            "ci_low",
            "ci_high",
            "best_layer",
            "status",
            "reason",
        }
        assert all(board[name].dims == ("model", "dataset", "metric") for name in names)
        assert board.attrs["format_version"] == 1 and "torch" in board.attrs["provenance"]
        assert (board["parameters"].item(), board["simulated"].item(), board["region"].item()) == (0, True, "V1")
        np.testing.assert_allclose(layers["layer_raw"].isel(depth=0), board["raw"], atol=1e-6)
        score = board["score"].sel(metric="ridge").item()
    assert score == calcarine.score("tiny", "small", "ridge")["score"]
    assert calcarine.load_cell("tiny", "small", "ridge").sizes["unit"] == 60
    assert f"{score:.3f}" in Path("results/leaderboard.md").read_text(encoding="utf-8")
    assert f"{score:.3f}" in cli("show")[1]


def test_a_folder_accumulates_and_what_was_not_run_is_not_zero(cli):
    cli("run", "--suite=small")
    cli("run", "--suite=small", "--model=gabor", "--metric=cka")
    board = calcarine.load_leaderboard().sel(dataset="small", model=["tiny", "gabor"], metric=["ridge", "cka"])
    assert board["status"].values.tolist() == [["ok", "not-run"], ["not-run", "ok"]]
    assert (board["score"].isnull() == (board["status"] != "ok")).all()


def test_a_failed_cell_is_recorded_and_the_rest_go_on(cli):
    Path("faulty.py").write_text(FAULTY)
    Path("registry.yaml").write_text(SMALL + "plugins: [faulty.py]")
    choices = ["--model=faulty-model", "--model=tiny", "--metric=faulty-metric", "--metric=ridge"]
    status, printed = cli("run", "--suite=small", *choices)
    assert status == 1 and "RuntimeError: no such luck" in printed and "Traceback" not in printed
    board = calcarine.load_leaderboard().sel(dataset="small")
    assert board["status"].values.tolist() == [["failed", "failed"], ["failed", "ok"]]
    assert "(test stimulus, unit)" in board["reason"].sel(model="tiny", metric="faulty-metric").item()


def test_with_no_network_a_run_scores_what_it_can_and_says_how_to_get_the_rest(cli):
    both = ["run", "--suite=small", "--dataset=small", "--dataset=cowley2023-210325"]
    status, printed = cli(*both)
    assert status == 0 and "unavailable" in printed and "CALCARINE_MIRROR" in printed
    assert cli(*both, "--strict")[0] == 1
    assert cli("run", "--suite=small", "--dataset=cowley2023-210325")[0] == 1
    assert cli("download", "cowley2023-210325")[0] == 1
    assert "0 scored (0 reused), 1 unavailable" in cli("run", "--suite=small", "--model=torchvision:squeezenet1_1")[1]


def test_a_score_outlives_the_loss_of_its_data(cli, mirror, monkeypatch):
    command = ["run", "--model=tiny", "--dataset=kriegeskorte2008-monkey-it", "--metric=rsa", "--metric=pls"]
    assert cli(*command)[0] == 0
    assert calcarine.load_leaderboard()["status"].values.ravel().tolist() == ["not-applicable", "ok"]
    monkeypatch.delenv("CALCARINE_MIRROR")
    assert "unavailable" in cli(*command)[1]
    assert calcarine.load_leaderboard()["status"].sel(metric="rsa") == "ok"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--model=pixel"], "Did you mean 'pixels'"),
        (["run", "--model=tim:resnet18"], "Did you mean 'timm:resnet18'"),
        (["run", "--suite=quik"], "Did you mean 'quick'"),
        (["run", "--suite=small", "--dataset=small-x"], "Did you mean 'small'"),
        (["run", "--suite=small", "--device=gpu"], "no device 'gpu'. Choose auto, cpu, cuda"),
        (["run", "--suite=small", "--memory=lots"], "such as 8GB"),
        (["run", "--registry=absent.yaml"], "absent.yaml"),
        (["list", "modles"], "Did you mean 'models'"),
        (["show", "nowhere"], "no results in nowhere"),
    ],
)
def test_a_wrong_call_exits_with_2_and_writes_nothing(cli, arguments, message):
    status, printed = cli(*arguments)
    assert status == 2 and message in printed
    assert not Path("results").exists()


def test_download_shows_the_licence_and_citation(cli, mirror):
    status, printed = cli("download", "cowley2023-210325", "pixels")
    assert status == 0 and "GPL-3.0" in printed and "Cowley, Stan, Pillow & Smith 2023" in printed


def test_files_are_checked_kept_and_taken_from_the_mirror_first(monkeypatch):
    Path("served/set").mkdir(parents=True)
    Path("served/set/a.bin").write_bytes(b"content")
    checksum = hashlib.sha256(b"content").hexdigest()
    with serving("served") as (address, requested):
        file = RemoteFile("set/a.bin", f"{address}/set/a.bin", checksum)
        with pytest.raises(DataError, match="checksum"):
            RemoteFile("set/a.bin", file.url, "0" * 64).fetch()
        assert not list(Path("home").rglob("*.bin"))
        assert file.fetch().read_bytes() == file.fetch().read_bytes() == b"content"
        assert len(requested) == 2

        monkeypatch.setenv("CALCARINE_MIRROR", "served")
        assert file.fetch() == Path("served/set/a.bin")
        Path("served/set/a.bin").write_bytes(b"tampered")
        with pytest.raises(DataError, match=r"a\.bin fails its checksum"):
            file.fetch()


def test_restricted_data_says_how_to_supply_a_copy():
    with serving(".") as (address, _), pytest.raises(UnavailableError, match=r"restricted.*CALCARINE_MIRROR"):
        RemoteFile("set/a.bin", f"{address}/restricted", "0" * 64).fetch()


def test_pruning_spares_what_is_recent_or_in_use(cli):
    cli("run", "--suite=small", "--model=tiny", "--model=pixels")
    old, recent = (path for path in features_folder().iterdir() if path.is_dir())
    assert "kB" in cli("cache", "size")[1]
    os.utime(old, (0, 0))
    cli("cache", "prune")
    assert (old.exists(), recent.exists()) == (False, True)
    with lock_of(recent):
        cli("cache", "prune", "--all")
        assert recent.exists()
    cli("cache", "prune", "--all")
    assert not recent.exists() and Path("results/leaderboard.nc").exists()


@pytest.mark.mirrored("yu2009", "trends")
def test_download_fetches_what_studies_and_metrics_need(cli, mirror):
    status, printed = cli("download", "population-pca", "pls-elmoznino", "pixels", "brainscore")
    printed = "".join(printed.split())
    assert status == 0 and "ex1_spikecounts.mat" in printed and "images_190923.zip" in printed
    assert "pixels:ready" in printed and "brainscore_2025" in printed
