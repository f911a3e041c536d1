"""`precision: bfloat16` is declared, keyed and shown."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from torch import nn

import calcarine
from support import DIMS, random_images, small_net, to_tensor

LAYERS = ["0", "1", "3"]


def model(precision, **traits):
    return calcarine.Model(small_net(), preprocess=to_tensor, layers=LAYERS, precision=precision, **traits)


@pytest.fixture
def recording():
    images = random_images(70, size=16)
    responses = images.mean((1, 2))[:, None] + 3 * np.random.RandomState(0).randn(70, 3, 3)
    return calcarine.Recording.from_arrays(images, responses, DIMS)


@pytest.mark.parametrize("count", [5, 70], ids=["as it is", "as a copy"])
def test_features_are_those_of_torchs_autocast_and_the_module_is_left_alone(count):
    images, rounded = random_images(count, size=16), model("bfloat16")
    found = calcarine.features(rounded, images, layers="0")["0"]
    batch = calcarine.load_model(rounded).preprocess(images)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = rounded.module[0](batch).float().flatten(1).numpy()
    exact = calcarine.features(model("float32"), images, layers="0")["0"]
    assert found.dtype == np.float32 and np.abs(found - expected).mean() < 0.1 * np.abs(found - exact).mean()
    assert all(weight.dtype == torch.float32 for weight in rounded.module.parameters())


@pytest.mark.parametrize("reduce", [None, "avgpool"])
def test_its_scores_are_close_and_neither_precision_is_served_the_others(recording, monkeypatch, tmp_path, reduce):
    def raws(precision):
        return calcarine.score(model(precision, reduce=reduce), recording, "cka")["layer_raw"].values

    exact, rounded = raws("float32"), raws("bfloat16")
    assert 1e-7 < np.abs(exact - rounded).max() < 0.01
    monkeypatch.setenv("CALCARINE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr("calcarine.extraction.extract.ACTIVATION_SHARE", 0)  # and by way of the disk
    np.testing.assert_allclose(raws("bfloat16"), rounded, atol=1e-9)
    np.testing.assert_allclose(raws("float32"), exact, atol=1e-9)


def test_it_is_shown_wherever_the_model_is(recording, cli):
    models = {"exact": model("float32"), "quick": model("bfloat16")}
    board = calcarine.run(models=models, datasets={"lab": recording}, metrics=["cka"])
    assert board["precision"].values.tolist() == ["", "bfloat16"]
    assert board["raw"].sel(model="exact") != board["raw"].sel(model="quick")
    assert "quick [bfloat16]" in cli("show")[1]
    assert calcarine.methods("results").text.count("bfloat16") == 1
    calcarine.publish("results", out="site")
    for page in ("index.html", "models/quick.html", "downloads/scores.csv", "downloads/leaderboard.md"):
        assert "bfloat16" in Path("site", page).read_text(encoding="utf-8"), page
    assert "bfloat16" in Path("site/downloads/latex/datasets/lab/cka.tex").read_text()


def test_no_verdict_table_or_figure_names_it_without_its_mark(recording, cli):
    def bare_names(text):
        assert "quick1" in text
        return re.findall(r"quick\d(?! \[?bfloat16).{0,30}", text)

    images = random_images(70, size=16)
    over_time = np.stack([recording.responses, -recording.responses], axis=-1)
    eeg = calcarine.Recording.from_arrays(images, over_time, (*DIMS, "time"), times=[0.1, 0.2])
    models = {"exact": model("float32"), "quick1": model("bfloat16"), "quick2": model("bfloat16")}
    calcarine.run(models=models, datasets={"lab": recording, "eeg": eeg}, metrics=["ridge"])
    plot = calcarine.plot
    figures = [plot.scores(), plot.layers(), plot.time(), plot.compare("exact", "quick1")]
    for figure in figures:
        assert not bare_names(" ".join(text.get_text() for text in figure.findobj(Text)))
    assert "model [bfloat16]" in [line.get_label() for line in plot.sweep(by="quick").axes[0].lines]
    assert "exact less quick1 [bfloat16]" in cli("compare", "exact", "quick1")[1]

    calcarine.publish("results", out="site")
    for page in ("index.html", "compare.html", "search.html", "datasets/lab.html"):
        assert not bare_names(re.sub(r"<[^>]*>", "", Path("site", page).read_text(encoding="utf-8"))), page


def test_a_partition_and_scores_by_category_carry_the_mark(recording):
    pooled = model("bfloat16", reduce="avgpool")
    parts = calcarine.partition(model("float32"), pooled, recording)
    assert "[" not in parts.attrs["model_a"] and parts.attrs["model_b"].endswith(" [avgpool, bfloat16]")
    by_kind = calcarine.by_category(calcarine.score(pooled, recording), recording, np.arange(70) % 2)
    assert by_kind.attrs["of_model"].endswith(" [avgpool, bfloat16]")


def test_a_studys_summary_says_which_models_are_approximated():
    Path("registry.yaml").write_text(
        "models: {quick: {use: pixels, precision: bfloat16}}\ndatasets: {v1: {use: simulated-v1, stimuli: 60}}"
    )
    chosen = {"models": ["quick", "gabor"], "datasets": ["v1"], "metrics": ["cka"]}
    summary = calcarine.run_study("recovery", **chosen, options={"simulations": 2}).attrs["summary"]
    assert summary.count("approximated") == 1 and "quick are approximated (bfloat16)" in summary


def test_a_registry_entry_that_changes_its_precision_is_scored_again():
    raws = []
    for precision in ("float32", "bfloat16", "float32"):
        Path("registry.yaml").write_text(f"models: {{mine: {{use: pixels, precision: {precision}}}}}")
        raws.append(calcarine.run(models="mine", datasets="simulated-v1", metrics="cka")["raw"].item())
    assert raws[0] == raws[2] != raws[1]


def test_rounding_is_not_fitted_in_a_layer_of_low_rank(recording):
    torch.manual_seed(0)
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 60, bias=False))
    models = (calcarine.Model(module, preprocess=to_tensor, precision=name) for name in ("float32", "bfloat16"))
    exact, rounded = (calcarine.score(model, recording, "ols", layers="2") for model in models)
    assert rounded["raw"] == pytest.approx(exact["raw"].item(), abs=0.05)


def test_features_do_not_depend_on_the_other_images_or_layers():
    torch.manual_seed(0)
    module, images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), random_images(70)
    module(3 * torch.randn(8, 3, 8, 8))  # gives the norm statistics of its own
    rounded = calcarine.Model(module, preprocess=to_tensor, precision="bfloat16")
    few = calcarine.features(rounded, images[:8], layers="2")["2"]
    for layers in (["2"], ["0", "2"]):
        assert (calcarine.features(rounded, images, layers=layers)["2"][:8] == few).mean() > 0.99


def test_other_precisions_and_weights_of_other_types_are_refused(recording):
    with pytest.raises(calcarine.ModelError, match="weights in float32"):
        calcarine.load_model(calcarine.Model(small_net().half(), preprocess=to_tensor, precision="bfloat16"))
    with pytest.raises(calcarine.UsageError, match=r"no precision 'bf16'.*bfloat16"):
        calcarine.score(model("bf16"), recording)
    Path("registry.yaml").write_text("models: {mine: {use: pixels, precision: float16}}")
    with pytest.raises(calcarine.UsageError, match="bfloat16"):
        calcarine.load_model("mine")


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads Linux's x86 flags")
def test_a_processor_that_lacks_the_instructions_gets_a_warning(caplog):
    calcarine.load_model(model("bfloat16"), device="cpu")
    assert ("float32 would be quicker" in caplog.text) == ("avx512_bf16" not in Path("/proc/cpuinfo").read_text())
