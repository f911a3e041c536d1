"""Nothing is computed twice, and nothing stale is served."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import calcarine
from support import DIMS, linear_problem, random_images, small_net, to_tensor

PLUGIN = """
import calcarine, numpy as np, torch, lab_helper
from support import linear_problem, small_net, to_tensor

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_net(seed=0)

    def forward(self, x):
        with open("images-seen", "a") as log:
            log.write("x" * len(x))
        return lab_helper.squash(self.body(x)).relu()

def model():
    mean = 0.5
    return calcarine.Model(Net(), layers=["output"], preprocess=lambda image: to_tensor(image) - mean)

class Neighbours(calcarine.EncodingMetric):
    def predict(self, layer, fold):
        nearest = layer.gram[fold.test][:, fold.train].argsort(descending=True)
        return fold.responses[nearest[:, : lab_helper.neighbours() + 2]].mean(1)

@calcarine.hookimpl
def calcarine_models():
    return [calcarine.ModelSpec("mine", model)]

@calcarine.hookimpl
def calcarine_datasets():
    return [
        calcarine.DatasetSpec("a", lambda: linear_problem(60, noise=1.0)[1]),
        calcarine.DatasetSpec("b", lambda: linear_problem(50, seed=1)[1]),
    ]

@calcarine.hookimpl
def calcarine_metrics():
    return [calcarine.MetricSpec("near", Neighbours)]
"""
HELPER = "def squash(x): return x\ndef neighbours(): return 3\n"
MODEL_EDITS = [
    ("lab.py", "small_net(seed=0)", "small_net(seed=1)"),
    ("lab.py", "mean = 0.5", "mean = 0.4"),
    ("lab.py", ".relu()", ".sigmoid()"),
    ("lab_helper.py", "return x", "return x * x"),
]
METRIC_EDITS = [("lab.py", "+ 2]]", "+ 5]]"), ("lab_helper.py", "return 3", "return 11")]
DATA_EDIT = ("lab.py", "noise=1.0", "noise=2.0")


@pytest.fixture(autouse=True)
def lab(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab.py").write_text(PLUGIN)
    Path("lab_helper.py").write_text(HELPER)
    Path("registry.yaml").write_text("plugins: [lab.py]")


def run(models="mine", datasets="a", metrics="near", out="results"):
    sys.modules.pop("lab_helper", None)
    Path("images-seen").write_text("")
    return calcarine.run(models=models, datasets=datasets, metrics=metrics, out=out)


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.parametrize("change", [*MODEL_EDITS, *METRIC_EDITS, DATA_EDIT], ids=lambda change: change[2])
def test_after_any_change_the_result_equals_a_run_with_an_empty_cache(change):
    before = run()["score"].item()
    edit(*change)
    after = run()["score"].item()
    shutil.rmtree("home")
    assert before != after == run(out="fresh")["score"].item()


def test_another_metric_or_another_run_shows_the_model_only_the_probes():
    run()
    assert len(Path("images-seen").read_text()) == 60 + 5
    for metrics in ("near", ["pls", "ridge", "ols", "rsa", "cka", "pls-brainscore"]):
        assert (run(metrics=metrics)["status"] == "ok").all()
        assert len(Path("images-seen").read_text()) == 5


def test_stored_cells_are_reused_without_the_cache(cli):
    run()
    shutil.rmtree("home")
    assert "1 reused" in cli("run", "--model=mine", "--dataset=a", "--metric=near")[1]


@pytest.mark.parametrize("change", MODEL_EDITS, ids=lambda change: change[2])
def test_a_changed_model_loses_its_old_scores_and_others_keep_theirs(change):
    run(["mine", "pixels"], ["a", "b"])
    edit(*change)
    assert run()["status"].values[..., 0].tolist() == [["ok", "not-run"], ["ok", "ok"]]


@pytest.mark.parametrize("change", [*METRIC_EDITS, DATA_EDIT], ids=lambda change: change[2])
def test_scores_from_a_changed_metric_or_dataset_never_stand_beside_new_ones(change):
    run(["mine", "pixels"])
    edit(*change)
    stale = run().sel(model="pixels")
    assert stale["status"].item() == "not-run" and np.isnan(stale["score"].item())


def test_an_edit_that_changes_no_number_keeps_the_other_rows():
    run(["mine", "pixels"], ["a", "b"])
    edit("lab.py", "class Neighbours", "# a comment\nclass Neighbours")
    assert (run()["status"] == "ok").all()


def test_a_module_or_an_image_changed_in_place_is_seen():
    paths = [f"{index}.png" for index in range(40)]
    for path, image in zip(paths, random_images(40), strict=True):
        Image.fromarray(image).save(path)
    recording = calcarine.Recording.from_arrays(paths, linear_problem(40)[1].responses, DIMS)
    module = torch.nn.Sequential(small_net(), torch.nn.LeakyReLU())

    def score():
        return float(calcarine.score(module, recording, "ridge", layers="1", preprocess=to_tensor)["raw"])

    scores = [score()]
    for change in (lambda: module[0][0].bias.data.add_(0.3), lambda: Image.new("RGB", (8, 8)).save(paths[3])):
        change()
        scores.append(score())
        shutil.rmtree("home")
        assert scores[-2] != scores[-1] == score()


@pytest.mark.parametrize("pattern", ["home/features/*/*.npz", "results/cells/*.nc"])
def test_a_damaged_file_is_made_again(pattern):
    before = run()["score"].item()
    (path,) = Path().glob(pattern)
    path.write_bytes(path.read_bytes()[:500])
    assert run(out="results" if "cells" in pattern else "other")["score"].item() == before
