"""Principal components of reference images, and the two protocols built on them, against scikit-learn."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import ShuffleSplit

import calcarine
from calcarine import Compute, LoadedMetric
from calcarine.data.images import ImageSet, read_images
from calcarine.extraction.cache import save_tensors
from calcarine.extraction.readers import NetworkReader
from calcarine.scoring.evaluate import evaluate
from calcarine_plugins.metrics.protocols import ElmozninoOLS, ElmozninoPLS
from support import DIMS, linear_problem, random_images, small_net, to_tensor

CPU = Compute.choose("cpu")


def folder_of(images, name="references"):
    Path(name).mkdir(exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{name}/{index}.png")
    return Path(name)


def raw(module, images, layer):
    return calcarine.features(module, images, layers=layer, preprocess=to_tensor)[layer].astype(float)


def driven_by(module, images, units=6, **labels):
    """Simulated units that are noisy linear functions of the network's first layer."""
    random, x = np.random.RandomState(0), raw(module, images, "1")
    signal = (x - x.mean(0)) @ random.randn(x.shape[1], units)
    responses = signal[:, None] / signal.std() + 0.7 * random.randn(len(x), 4, units)
    return calcarine.Recording.from_arrays(images, responses, DIMS, **labels)


def layers_for(metric, module, recording, names):
    model = calcarine.load_model(module, layers=names, preprocess=to_tensor, device="cpu")
    dataset = calcarine.LoadedDataset(recording)
    context = calcarine.StudyContext({}, CPU, Path(), None)
    return context.layers(model, dataset, metric and LoadedMetric.of(metric)), dataset


def counting(module):
    """The sum of each image that the module is shown."""
    shown = []
    module.register_forward_pre_hook(lambda _, inputs: shown.extend((inputs[0] * 255).round().sum((1, 2, 3)).tolist()))
    return shown


def correlations(one, other):
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(one.T, other.T, strict=True)])


@pytest.mark.parametrize(
    ("size", "count", "components", "spilled", "gain"),
    [
        (8, 40, 40, False, 1),
        (8, 160, 30, False, 1),
        (20, 40, 25, False, 1),
        (20, 40, 40, True, 1),
        (20, 40, 40, False, 1e20),
    ],
    ids=["float64", "more images than features", "float32", "on disk", "blown up"],
)
def test_the_scores_are_scikit_learns_principal_components(monkeypatch, size, count, components, spilled, gain):
    monkeypatch.setattr("calcarine.extraction.activations.BLOCK_COLUMNS", 100)
    if spilled:
        monkeypatch.setattr("calcarine.extraction.extract.ACTIVATION_SHARE", 0)
    module, images, others = small_net(), random_images(50, size), random_images(count, size, seed=1) // 2
    module[0].weight.data *= gain
    metric = ElmozninoPLS(reference_path=folder_of(others), reference_count=count, principal_components=components)
    layer = layers_for(metric, module, driven_by(module, images), ["1"])[0]["1"]

    # As many centred images as components span one fewer.
    pca = PCA(min(components, count - 1), svd_solver="full").fit(raw(module, others, "1"))
    expected, found = pca.transform(raw(module, images, "1")), (layer.features + layer.mean).numpy()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found * np.sign((found * expected).sum(0)), expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize("layer", ["1", "3"], ids=["projected", "narrow enough"])
def test_pls_elmoznino_is_scikit_learns_pca_and_pls(layer):
    module, images, others = small_net(), random_images(120), random_images(60, seed=1)
    recording = driven_by(module, images)
    metric = ElmozninoPLS(reference_path=folder_of(others), reference_count=60, principal_components=60)
    result = calcarine.score(module, recording, metric, layers=layer, preprocess=to_tensor)

    x, y = raw(module, images, layer), recording.responses.mean(1)
    if x.shape[1] > 60:
        x = PCA(59, svd_solver="full").fit(raw(module, others, layer)).transform(x)
    medians = [
        np.median(correlations(PLSRegression(25, scale=False).fit(x[train], y[train]).predict(x[test]), y[test]))
        for train, test in ShuffleSplit(10, train_size=0.9, random_state=1).split(x)
    ]
    r, ceiling = np.mean(medians), calcarine.score(x, recording, "pls-brainscore")["ceiling"].item()
    assert result["raw"].item() == pytest.approx(r, abs=1e-6)
    assert result["score"].item() == pytest.approx(np.sign(r) * (r / ceiling) ** 2, abs=1e-6)
    assert result["ci_low"] < result["score"] < result["ci_high"]
    assert metric.normalise(-0.4, 0.8) == pytest.approx(-0.25)


@pytest.mark.parametrize("components", [10, 60], ids=["least squares", "minimum norm"])
def test_ols_elmoznino_is_scikit_learns_on_category_means(components):
    module, images, others = small_net(), random_images(135), random_images(70, seed=1)
    conditions, folds, subjects = np.arange(135) % 45, np.arange(45) % 9, np.arange(12) % 3
    responses = driven_by(module, images, units=12).responses.reshape(3, 45, 4, 12).mean(0)
    recording = calcarine.Recording.from_arrays(
        images, responses, DIMS, conditions=conditions, split=folds, subjects=subjects
    )
    metric = ElmozninoOLS(reference_path=folder_of(others), reference_count=70, principal_components=components)
    result = calcarine.score(module, recording, metric, layers="1", preprocess=to_tensor)

    x = PCA(components, svd_solver="full").fit(raw(module, others, "1")).transform(raw(module, images, "1"))
    x, y = x.reshape(3, 45, -1).mean(0), responses.mean(1)
    tests = [folds == fold for fold in range(9)]
    r = np.mean(
        [correlations(LinearRegression().fit(x[~test], y[~test]).predict(x[test]), y[test]) for test in tests], axis=0
    )
    expected = np.mean([np.median(r[subjects == subject]) for subject in range(3)])
    assert result["score"].item() == pytest.approx(expected, abs=1e-6) and result["scale"] == "raw"


def test_ols_elmoznino_refuses_a_dataset_with_no_folds_before_the_model_runs():
    shown = counting(module := small_net())
    with pytest.raises(calcarine.NotApplicableError, match="folds"):
        calcarine.score(module, linear_problem()[1], "ols-elmoznino", layers="1", preprocess=to_tensor)
    assert not shown


def test_reference_images_are_distinct_and_never_among_the_stimuli():
    stimuli, others = random_images(30), random_images(20, seed=1)
    folder = folder_of([*stimuli, *others, *others[:5]])

    def draw(count):
        metric = LoadedMetric.of(ElmozninoPLS(reference_path=folder, reference_count=count))
        return metric.references.beside(ImageSet.survey(read_images(stimuli))).digests

    assert sorted(draw(20)) == sorted(ImageSet.survey(read_images(others)).digests)
    assert draw(12) == draw(20)[:12]
    with pytest.raises(calcarine.DataError, match=r"only 20 are distinct.*reference_count"):
        draw(21)


def test_the_default_references_avoid_each_session(mirror):
    pool = LoadedMetric.of(ElmozninoPLS()).references
    for session in ("190923", "210325"):
        stimuli = ImageSet.survey(calcarine.load_dataset(f"cowley2023-{session}").pictures)
        assert len(set(pool.beside(stimuli).digests) - set(stimuli.digests)) == 1000


def test_narrow_layers_need_no_reference_images_and_wide_stored_features_have_no_score():
    x, recording = linear_problem(60)
    assert (
        calcarine.score(x, recording, "pls-elmoznino")["raw"] == calcarine.score(x, recording, "pls-brainscore")["raw"]
    )
    with pytest.raises(calcarine.NotApplicableError, match="stored features"):
        calcarine.score(np.tile(x, 84), recording, "pls-elmoznino")


def test_whole_layers_cannot_pass_for_principal_components():
    module, metric = small_net(), ElmozninoPLS(reference_count=20, principal_components=20)
    layers, dataset = layers_for(None, module, linear_problem(60)[1], ["1"])
    with pytest.raises(calcarine.UsageError, match="reference images"):
        evaluate(metric, layers, dataset)
    metric = replace(metric, reference_path=folder_of(random_images(20, seed=1)))
    with pytest.raises(calcarine.UsageError, match="can be kept"):
        calcarine.fit(module, linear_problem(60)[1], metric, layers="1", preprocess=to_tensor)


def test_a_models_own_reduction_applies_to_the_reference_images_too():
    module, images, others = small_net(), random_images(50), random_images(30, seed=1)
    metric = ElmozninoPLS(reference_path=folder_of(others), reference_count=30, principal_components=3)
    model = calcarine.Model(module, preprocess=to_tensor, reduce="avgpool")
    found = layers_for(metric, model, driven_by(module, images), ["1"])[0]["1"].features.numpy()
    x, references = (raw(module, shown, "1").reshape(len(shown), 4, -1).mean(2) for shown in (images, others))
    expected = PCA(3).fit(references).transform(x)
    np.testing.assert_allclose(abs(found), abs(expected - expected.mean(0)), atol=1e-5)
    with pytest.raises(calcarine.NotApplicableError, match="reduce: pca"):
        layers_for(metric, replace(model, reduce="pca", reduce_to=10), driven_by(module, images), ["1"])


class TestAcrossDatasets:
    """One model is scored on one set of stimuli after another, with the same 30 reference images."""

    @pytest.fixture(autouse=True)
    def references(self, monkeypatch, tmp_path):
        monkeypatch.setattr("calcarine.extraction.activations.BLOCK_COLUMNS", 100)
        self.others, self.features = random_images(30, 20, seed=9), tmp_path / "home/features"
        self.metric = ElmozninoPLS(reference_path=folder_of(self.others), reference_count=30, principal_components=20)

    def score(self, stimuli, weights=0):
        """Check the scores against scikit-learn, and return how many reference images the model saw."""
        module, images = small_net(weights), random_images(40, 20, seed=stimuli)
        expected = PCA(20, svd_solver="full").fit(raw(module, self.others, "1")).transform(raw(module, images, "1"))
        recording, shown = driven_by(module, images), []
        original = NetworkReader.stream
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(NetworkReader, "stream", lambda *args: shown.append(args[0].n_images) or original(*args))
            layer = layers_for(self.metric, module, recording, ["1"])[0]["1"]
        np.testing.assert_allclose(abs(layer.features + layer.mean), abs(expected), atol=1e-3 * expected.std())
        return sum(shown) - len(images)

    def kept(self):
        return list(self.features.glob("*/references-*/*.npz"))

    def test_the_model_sees_them_once_and_only_the_last_models_are_kept(self):
        assert [self.score(stimuli) for stimuli in range(3)] == [30, 0, 0]
        assert [self.score(stimuli, weights=1) for stimuli in range(2)] == [30, 0]
        assert len(self.kept()) == 1

    def test_a_damaged_file_is_made_again(self):
        self.score(0)
        content = bytearray(self.kept()[0].read_bytes())
        content[len(content) // 2] ^= 0x40
        self.kept()[0].write_bytes(content)
        assert [self.score(1), self.score(2)] == [30, 0]

    def test_a_quota_that_refuses_them_costs_no_score(self, monkeypatch):
        def save(folder, *rest):
            if folder.name.startswith("references-"):
                raise calcarine.CalcarineError("Its disk is full.")
            return save_tensors(folder, *rest)

        monkeypatch.setattr("calcarine.extraction.references.save_tensors", save)
        assert [self.score(0), self.score(1)] == [30, 30]

    def test_nothing_is_kept_on_a_disk_that_is_short(self, monkeypatch):
        monkeypatch.setattr("calcarine.extraction.references.MAX_DISK_SHARE", 0)
        assert [self.score(0), self.score(1)] == [30, 30] and not self.kept()

    def test_a_model_whose_own_do_not_fit_leaves_those_of_another(self, monkeypatch):
        self.score(0)
        monkeypatch.setattr("calcarine.extraction.references.MAX_DISK_SHARE", 0)
        assert [self.score(0, weights=1), self.score(1)] == [30, 0]


PLUGIN = """
import numpy as np, torch
import calcarine

def watched(_, inputs):
    with open("shown.txt", "a") as log:
        log.writelines(f"{hash(tuple(image.flatten().tolist()))}\\n" for image in inputs[0])
    if (inputs[0].flatten(1) == 0).all(1).any():
        return inputs[0] / 0

def net():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 1, 3))
    module.register_forward_pre_hook(watched)
    return calcarine.Model(module, layers=["1", "2"], preprocess=to_tensor)

def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

def simulated(seed: int):
    random = np.random.RandomState(seed)
    images = random.randint(0, 256, (60, 8, 8, 3), dtype=np.uint8)
    responses = images[:, None, 2:6, 3, 0] + 30 * random.randn(60, 4, 4)
    return calcarine.Recording.from_arrays(images, responses, ("stimulus", "repeat", "unit"))

@calcarine.hookimpl
def calcarine_models():
    return [calcarine.ModelSpec("net", net)]

@calcarine.hookimpl
def calcarine_datasets():
    return [calcarine.DatasetSpec("simulated", simulated)]
"""
PROBED = 3  # images of each set
SMALL = {"use": "pls-elmoznino", "reference_count": 30, "principal_components": 30}
ENTRIES = {
    "plugins": ["watched_plugin.py"],
    "datasets": {name: {"use": "simulated", "seed": seed} for seed, name in enumerate(["shown", "others"])},
    "metrics": {
        "by-path": SMALL | {"reference_path": "references"},
        "by-name": SMALL | {"reference_dataset": "others"},
    },
}


@pytest.fixture
def run():
    """Run some metrics. Returns the board, and how many real images the model saw."""
    Path("watched_plugin.py").write_text(PLUGIN)
    Path("mine.yaml").write_text(json.dumps(ENTRIES))
    folder_of(random_images(30, seed=5))
    real = np.concatenate([random_images(60), random_images(60, seed=1), *(random_images(30, seed=s) for s in (5, 6))])
    marks = {str(hash(tuple(to_tensor(image).flatten().tolist()))) for image in real}

    def call(*metrics, **settings):
        Path("shown.txt").write_text("")
        board = calcarine.run(models="net", datasets="shown", metrics=metrics, registry="mine.yaml", **settings)
        return board.squeeze(["model", "dataset"]), sum(mark in marks for mark in Path("shown.txt").read_text().split())

    return call


def test_one_pass_serves_every_metric_and_changes_no_other_score(run, monkeypatch):
    joint, seen = run("pls", "rsa", "by-path", "by-name")
    assert (joint["status"] == "ok").all() and seen == 60 + 30 + 30 + 3 * PROBED
    assert run("pls", "by-path", "by-name", out="again")[1] == 3 * PROBED

    monkeypatch.setenv("CALCARINE_HOME", "apart")
    alone = run("pls", "rsa", out="alone")[0]
    np.testing.assert_array_equal(alone["score"], joint["score"].sel(metric=alone["metric"]))
    monkeypatch.setenv("CALCARINE_HOME", "references-first")
    assert run("by-path", out="first")[1] == 90 + 2 * PROBED and run("ridge", out="first")[1] == PROBED


def test_other_images_under_the_same_name_are_another_metric(run, cli):
    before = run("by-path")[0]["raw"].item()
    calcarine.run(models="pixels", datasets="shown", metrics="by-path", registry="mine.yaml")
    folder_of(random_images(30, seed=6))
    printed = cli("run", "--model", "net", "--dataset", "shown", "--metric", "by-path", "--registry", "mine.yaml")[1]
    board = calcarine.load_leaderboard().squeeze()
    assert "has changed: 1." in " ".join(printed.split())
    assert board["raw"].sel(model="net") != before and board["status"].sel(model="pixels") == "not-run"


def test_a_fault_in_the_reference_images_costs_only_their_cells(run):
    folder_of([np.zeros((8, 8, 3), np.uint8)])
    board = run("by-path", "pls")[0]
    assert board["status"].values.tolist() == ["failed", "ok"]
    assert "reference images" in board["reason"].sel(metric="by-path").item()


def test_a_dry_run_counts_the_reference_images(run, cli, monkeypatch):
    command = ["run", "--model", "net", "--dataset", "shown", "--registry", "mine.yaml", "--dry-run"]
    command += ["--metric", "by-path", "--metric", "pls"]
    run("ridge")
    status, printed = cli(*command)
    assert status == 0 and "1 to extract, 1 features cached" in printed

    monkeypatch.setattr("calcarine.contract.compute.Compute.spare_bytes", lambda _: 1_500_000)
    Path("mine.yaml").write_text(json.dumps(ENTRIES).replace('"reference_count": 30', '"reference_count": 600'))
    folder_of(random_images(600, seed=5))
    status, printed = cli(*command)
    assert status == 1 and "600 reference images" in " ".join(printed.split())
    assert "1 refused, 1 features cached" in printed
    assert run("by-path", "pls")[0]["status"].values.tolist() == ["failed", "ok", "ok"]


def test_workers_find_the_same_reference_images(run, monkeypatch):
    here = run("by-path", "by-name")[0]
    monkeypatch.setenv("CALCARINE_HOME", str(Path("workers").absolute()))
    there = run("by-path", "by-name", jobs=2, memory="4GB", out="there")[0]
    assert (there["status"] == "ok").all()
    np.testing.assert_allclose(there["score"], here["score"], atol=1e-9)
