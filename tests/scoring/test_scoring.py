"""The statistics that the harness owns: folds, layer choice, ceilings and missing data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr

import calcarine
from calcarine import Compute, Layer, Recording
from calcarine.api.score import make_cells
from calcarine.scoring.evaluate import evaluate
from calcarine_plugins.metrics.ridge import Ridge
from support import DIMS, folds_of, linear_problem, random_images

METRICS = ["pls", "ridge", "ols", "rsa", "cka", "pls-brainscore"]
every_metric = pytest.mark.parametrize("metric", METRICS)


@every_metric
def test_the_generating_features_score_about_one(metric):
    result = calcarine.score("simulated-v1-truth", "simulated-v1", metric)
    assert float(result["score"]) == pytest.approx(1, abs=0.04)
    assert result.attrs["simulated"]


def null_raw(metric, seed, n=240):
    """With responses unrelated to the images and 30 layers on offer. Stimuli differ in strength, as real ones do."""
    random = np.random.RandomState(seed)
    responses = random.randn(n, 12) * np.exp(0.3 * random.randn(n, 1)) + random.randn(12)
    recording = Recording.from_arrays(random_images(n, 2, seed), responses, ("stimulus", "unit"))
    arrays = {f"layer{index}": random.randn(n, 4) + random.randn(4) for index in range(30)}
    compute = Compute.choose("cpu")
    (cell,) = make_cells(arrays, recording, metric, None, None, None, compute)
    layers = {name: Layer.from_array(values, name) for name, values in arrays.items()}
    result = evaluate(cell.metric.metric, layers, cell.dataset, intervals=False)
    return float(result["raw"]), float(result["layer_raw"].max())


@every_metric
def test_choosing_among_thirty_layers_finds_nothing_in_noise(metric):
    raw, best_in_hindsight = np.mean([null_raw(metric, seed) for seed in range(20)], axis=0)
    assert abs(raw) < 0.02
    assert best_in_hindsight > raw + 0.01  # the bias that there was to avoid


@every_metric
def test_the_layer_that_made_the_responses_is_picked(metric):
    x, recording = linear_problem(noise=0.3, units=20)
    random = np.random.RandomState(5)
    result = calcarine.score({"a": random.randn(100, 12), "b": x, "c": random.randn(100, 200)}, recording, metric)
    assert set(result["fold_layer"].values) == {"b"}
    assert float(result["raw"]) == pytest.approx(float(result["layer_raw"].sel(layer="b")), abs=1e-6)


@pytest.mark.parametrize("metric", ["pls", "ridge", "ols", "rsa", "cka"])
def test_a_folds_own_responses_touch_neither_its_pick_nor_its_predictions(metric):
    x, recording = linear_problem(60, noise=4)
    random = np.random.RandomState(5)
    layers = {str(index): np.c_[x, 3 * random.randn(60, 20 * index)] for index in range(1, 5)}
    before = calcarine.score(layers, recording, metric)
    for fold, (_, test) in enumerate(folds_of(before, recording)[:3]):
        responses = recording.responses.copy()
        responses[test] = 30 * layers["4"][test, None, -8:]
        after = calcarine.score(layers, replace(recording, responses=responses), metric)
        assert after["fold_layer"][fold] == before["fold_layer"][fold]
        if "unit" in after.dims:
            own = before["held_out_fold"].values == fold
            np.testing.assert_allclose(after["predicted"][own], before["predicted"][own], atol=1e-6)


def test_there_are_ten_disjoint_folds_that_respect_groups():
    groups = np.random.RandomState(0).randint(0, 30, 100)
    x, recording = linear_problem(groups=groups)
    folds = folds_of(calcarine.score(x, recording, "ridge"), recording)
    assert len(folds) == 10
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(100))
    assert not any(set(groups[train]) & set(groups[test]) for train, test in folds)


@pytest.mark.parametrize("metric", ["ridge", "pls-brainscore"])
@pytest.mark.parametrize("copies", [4, 100])
def test_copies_of_an_image_cannot_leak(metric, copies):
    random = np.random.RandomState(0)
    rows = np.r_[np.arange(100), np.arange(copies)]
    responses = random.randn(100, 30)[rows]
    responses[rows < copies] *= 50
    recording = Recording.from_arrays(random_images(100)[rows], responses, ("stimulus", "unit"))
    assert abs(calcarine.score(random.randn(100, 500)[rows], recording, metric)["raw"]) < 0.12


@pytest.mark.parametrize("metric", ["pls", "ridge", "rsa"])
def test_the_order_of_rows_does_not_matter(metric):
    x, recording = linear_problem()
    order = np.random.RandomState(1).permutation(100)
    shuffled = Recording.from_arrays(random_images(100)[order], recording.responses[order], DIMS, stimulus_ids=order)
    names = ["score", "ceiling", "ci_low"]
    first, second = calcarine.score(x, recording, metric), calcarine.score(x[order], shuffled, metric)
    xr.testing.assert_allclose(first[names], second[names], atol=1e-5)


def test_labelled_features_are_matched_by_id():
    x, recording = linear_problem()
    order = np.random.RandomState(1).permutation(100)
    labelled = xr.DataArray(x[order], {"image": recording.stimulus_ids[order]}, ("image", "feature"))
    brainio = xr.DataArray(x[order].T, {"stimulus_id": ("presentation", order)}, ("neuroid", "presentation"))
    for features in (labelled, labelled.to_pandas(), brainio, pd.DataFrame(x[order]).assign(stimulus_id=order)):
        assert calcarine.score(features, recording, "cka")["raw"] == calcarine.score(x, recording, "cka")["raw"]


@pytest.mark.parametrize("metric", ["ridge", "rsa"])
def test_a_datasets_own_split_is_used(metric):
    x, recording = linear_problem(split=["Train"] * 70 + ["test"] * 30)
    result = calcarine.score({"a": x, "b": x[:, :2]}, recording, metric)
    assert list(result["held_out_stimulus"].values) == [str(row) for row in range(70, 100)]
    assert result["ci_low"] < result["score"] < result["ci_high"]


def test_the_ceiling_is_the_known_reliability_and_the_score_follows_its_formula():
    random = np.random.RandomState(0)
    signal = random.randn(400, 30)
    responses = signal[:, None] + 2 * random.randn(400, 4, 30)
    result = calcarine.score(signal, Recording.from_arrays(random_images(400), responses, DIMS), "ridge")
    assert float(result["ceiling"]) == pytest.approx(1 / (1 + 4 / 4), abs=0.03)
    assert float(result["score"]) == pytest.approx(float(result["raw"] ** 2 / result["ceiling"]))


def test_subjects_are_fitted_apart_and_averaged_with_the_others_as_a_reference():
    x, recording = linear_problem(units=9, subjects=list("aaabbbbbb"))
    result = calcarine.score(x, recording, "pls")
    alone = list(replace(recording, subjects=None, regions=recording.subjects).by_region().values())
    np.testing.assert_allclose(result["subject_raw"], [calcarine.score(x, one, "pls")["raw"] for one in alone])
    assert float(result["raw"]) == pytest.approx(float(result["subject_raw"].mean()))
    others = [calcarine.score(other.responses.mean(1), one, "pls")["raw"] for one, other in (alone, alone[::-1])]
    assert float(result["peers"]) == pytest.approx(np.mean(others) ** 2 / float(result["ceiling"]))


def test_regions_come_apart_along_a_dimension():
    x, recording = linear_problem(regions=["V4"] * 5 + ["IT"] * 3)
    result = calcarine.score(x, recording, "ridge")
    assert result["score"].sel(region="IT") == calcarine.score(x, recording.by_region()["IT"], "ridge")["score"]
    assert list(result["unit_region"].values) == ["V4"] * 5 + ["IT"] * 3


def test_rsa_on_subjects_rdms_with_missing_pairs():
    random = np.random.RandomState(0)
    x = random.randn(30, 50)
    model = pdist(x, "correlation")
    rdms = model + 0.2 * random.randn(3, len(model))
    rdms[0, ::7] = np.nan
    result = calcarine.score(x, Recording.from_arrays(random_images(30), rdms=rdms), "rsa")
    expected = [spearmanr(model, own, nan_policy="omit")[0] for own in rdms]
    np.testing.assert_allclose(result["subject_raw"], expected, atol=1e-6)
    square = Recording.from_arrays(random_images(30), rdms=[squareform(own, checks=False) for own in rdms])
    assert calcarine.score(x, square, "rsa")["score"] == result["score"]


def test_several_images_of_a_condition_are_averaged():
    x, recording = linear_problem(40, features=100)
    jitter = np.random.RandomState(1).randn(40, 100)
    shown = Recording.from_arrays(random_images(80), recording.responses, DIMS, conditions=[*range(40)] * 2)
    averaged, direct = calcarine.score(np.r_[x + jitter, x - jitter], shown), calcarine.score(x, recording)
    assert float(averaged["score"]) == pytest.approx(float(direct["score"]), abs=1e-8)


@every_metric
def test_a_dead_layer_scores_zero_and_is_not_picked(metric):
    x, recording = linear_problem()
    result = calcarine.score({"dead": np.full((100, 300), 0.1, np.float32), "x": x}, recording, metric)
    assert (result["layer_raw"].sel(layer="dead"), result["best_layer"]) == (0, "x")
    with pytest.raises(calcarine.ModelError, match="same features for every image"):
        calcarine.score(np.ones((100, 5)), recording, metric)


def test_too_few_stimuli_or_groups_are_refused():
    for x, recording in (linear_problem(10), linear_problem(groups=np.arange(100) % 2)):
        with pytest.raises(calcarine.NotApplicableError, match="Cross-validation needs"):
            calcarine.score(x, recording, "ridge")


def test_units_in_blocks_give_the_same_result(monkeypatch):
    x, recording = linear_problem(units=11)
    layers = {"a": x, "b": np.tanh(x)}
    whole = calcarine.score(layers, recording, "ridge")
    monkeypatch.setattr("calcarine.scoring.base.BLOCK_VALUES", 300)
    xr.testing.assert_allclose(calcarine.score(layers, recording, "ridge"), whole, atol=1e-6)


def test_a_descriptive_metric_returns_its_arrays_for_each_layer():
    class Spread(calcarine.DescriptiveMetric):
        needs = ("features", "labels")
        headline = "largest"

        def describe(self, layer, recording):
            raw = (layer.features + layer.mean).numpy()
            return xr.Dataset({"largest": raw.max(), "first_row": ("column", raw[0, :3])})

    x, recording = linear_problem(30, features=50, categories=np.arange(30) % 3)
    result = calcarine.score({"a": x, "b": 2 * x}, recording, Spread())
    np.testing.assert_allclose(result["first_row"], [x[0, :3], 2 * x[0, :3]])
    assert (result["scale"], float(result["score"])) == ("descriptive", pytest.approx(2 * x.max()))
    with pytest.raises(calcarine.NotApplicableError, match="category"):
        calcarine.score(x, replace(recording, categories=None), Spread())


def test_a_metric_where_lower_is_better_picks_the_lowest_layer():
    from calcarine_plugins.metrics.pls import PLS

    class SquaredError(PLS):
        higher_is_better, scale = False, None

        def statistic(self, predicted, observed, weights):
            return weights @ (predicted - observed) ** 2 / weights.sum(1, keepdim=True)

    x, recording = linear_problem()
    result = calcarine.score({"part": x[:, :2], "all": x}, recording, SquaredError())
    assert (result["best_layer"], result["scale"]) == ("all", "raw")


def test_stimuli_shown_once_lower_the_ceiling_as_they_lower_raw():
    x, recording = linear_problem(600, features=4, units=20, repeats=10)
    recording.responses[150:, 1:] = np.nan
    assert float(calcarine.score(x, recording, "ridge")["score"]) == pytest.approx(1, abs=0.08)
    assert calcarine.score(x, recording, "cka")["scale"] == "raw"


def test_the_ceiling_leaves_out_the_differences_between_groups_as_raw_does():
    random, groups = np.random.RandomState(0), np.arange(400) // 40
    x = 2 * random.randn(10, 4)[groups] + random.randn(400, 4)
    responses = (x @ random.randn(4, 20))[:, None] + 4 * random.randn(400, 4, 20)
    recording = Recording.from_arrays(random_images(400), responses, DIMS, groups=groups)
    assert float(calcarine.score(x, recording, "ridge")["score"]) == pytest.approx(1, abs=0.08)


def test_a_subjects_units_of_measurement_change_no_ceiling():
    x, recording = linear_problem(units=12, subjects=list("abc") * 4)
    louder = replace(recording, responses=recording.responses * np.tile([100, 1, 1], 4))
    names = ["score", "ceiling", "peers", "ci_low"]
    xr.testing.assert_allclose(calcarine.score(x, louder, "cka")[names], calcarine.score(x, recording, "cka")[names])


def test_small_groups_are_gathered_into_folds_large_enough_to_correlate():
    x, recording = linear_problem(116, groups=np.r_[[0] * 50, [1] * 50, 2 + np.arange(16) // 2])
    assert min(len(test) for _, test in folds_of(calcarine.score(x, recording, "ridge"), recording)) >= 4
    with pytest.raises(calcarine.NotApplicableError, match="too few to correlate"):
        calcarine.score(x, replace(recording, groups=None, split=np.arange(116).astype(str)), "ridge")


def test_regions_may_have_different_numbers_of_folds():
    x, recording = linear_problem(60, regions=["V4"] * 5 + ["IT"] * 3)
    recording.responses[30:, :, 5:] = np.nan
    assert (calcarine.score(x, recording, "ridge")["fold_layer"] != "").sum("fold").values.tolist() == [10, 7]


def test_one_subjects_rdm_on_a_hundredfold_scale_barely_moves_the_ceiling():
    random = np.random.RandomState(0)
    x = random.randn(30, 50)
    rdms = pdist(x, "correlation") + 0.2 * random.randn(4, 435)
    even, uneven = (Recording.from_arrays(random_images(30), rdms=rdms * [[gain], [1], [1], [1]]) for gain in (1, 100))
    ceilings = [float(calcarine.score(x, recording, "rsa")["ceiling"]) for recording in (even, uneven)]
    assert ceilings[1] == pytest.approx(ceilings[0], abs=0.04)


@pytest.mark.parametrize("metric", ["pls", "pls-brainscore", "ridge", "ols"])
def test_a_unit_that_is_silent_in_training_scores_zero_on_narrow_and_wide_layers(metric):
    random = np.random.RandomState(0)
    features, responses = random.randn(100, 8), random.randn(100, 20)
    responses[:, 2:] = np.eye(100, 18)  # each of these units fires for one stimulus
    data = calcarine.Recording.from_arrays(random_images(100), responses, ("stimulus", "unit"))
    narrow, wide = (calcarine.score(np.pad(features, ((0, 0), (0, zeros))), data, metric) for zeros in (0, 200))
    np.testing.assert_allclose(narrow["unit_raw"], wide["unit_raw"], atol=1e-6)
    assert not np.nan_to_num(narrow["unit_raw"][2:]).any()


def two_layers_and_subjects(**labels):
    """Two layers that both have the default name, of which the first is better, and their dataset."""
    random = np.random.RandomState(0)
    features = random.randn(60, 4)
    responses = features @ random.randn(4, 8) + random.randn(60, 8)
    labels["subjects"] = np.repeat(["a", "b"], 4)
    recording = Recording.from_arrays(random_images(60, 2), responses, ("stimulus", "unit"), **labels)
    layers = {"features": Layer.from_array(features), "noise": Layer.from_array(random.randn(60, 4))}
    return layers, calcarine.LoadedDataset(recording)


class Neighbours(calcarine.EncodingMetric):
    def __init__(self, count=3, n_splits=10):
        self.count, self.n_splits = count, n_splits

    def splits(self, design):
        return super().splits(design)[: self.n_splits]

    def predict(self, layer, fold):
        distances = layer.gram.diagonal()[fold.train] - 2 * layer.gram[fold.test][:, fold.train]
        return fold.responses[distances.argsort(1)[:, : self.count]].mean(1)


def test_a_metric_that_is_changed_between_scores_is_scored_afresh():
    (layers, dataset), metric = two_layers_and_subjects(), Neighbours()
    evaluate(metric, layers, dataset)
    metric.count, metric.n_splits = 9, 5
    xr.testing.assert_identical(evaluate(metric, layers, dataset), evaluate(Neighbours(9, 5), layers, dataset))


def test_a_layer_goes_by_its_key_and_not_by_its_own_name():
    layers, dataset = two_layers_and_subjects()
    named = {name: replace(layer, name=name) for name, layer in layers.items()}
    xr.testing.assert_identical(evaluate(Neighbours(), layers, dataset), evaluate(Neighbours(), named, dataset))


def test_subjects_with_their_own_folds_pick_their_own_layers_on_given_splits():
    layers, dataset = two_layers_and_subjects(subject_folds={"a": np.arange(60) % 3, "b": np.arange(60) % 4})
    result = evaluate(Neighbours(), layers, dataset, [calcarine.Split(np.arange(40), np.arange(40, 60))])
    assert result["held_out_fold"].values.tolist() == [0] * 20 + [1] * 20


def test_no_splits_or_no_layers_are_refused():
    layers, dataset = two_layers_and_subjects()
    with pytest.raises(calcarine.NotApplicableError, match="none to test"):
        evaluate(Neighbours(), layers, dataset, splits=[])
    with pytest.raises(calcarine.UsageError, match="no layers"):
        evaluate(Neighbours(), {}, dataset)


def test_a_metrics_own_split_may_count_its_training_rows_from_the_end():
    x, data = linear_problem(n=100)

    def raw(train):
        class LastRowsTrain(Ridge):
            def splits(self, design):
                return [calcarine.Split(train, np.arange(30))]

        return calcarine.score(x, data, LastRowsTrain())["raw"].item()

    assert raw(np.arange(-70, 0)) == pytest.approx(raw(np.arange(30, 100)), abs=1e-12)
