"""Do 95% intervals hold the truth, and are equal models called equal? All data here is simulated.

    python benchmarks/intervals.py [--datasets N]

The truth is a score's mean over all the simulated datasets of a design, each with fresh stimuli and noise.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from scipy import stats

import calcarine
from calcarine import Estimate, Layer, LoadedDataset, LoadedMetric
from calcarine.scoring.evaluate import evaluate

LATENTS = 6
# The clearly worse model is scored on the first datasets only, which saves a quarter of the time.
POWER_DATASETS = 100


@dataclass(frozen=True)
class Design:
    datasets: int = 500
    stimuli: int = 120
    units: int = 12
    features: int = 30
    group_size: int = 1
    subjects: int = 1
    subject_spread: float = 0.0  # above 0, each dataset also draws new subjects, who differ in their noise
    feature_noise: float = 2.0
    layers: int = 1  # all about as good, so that the choice among them is mostly noise
    driving_share: float = 0.0  # above 0, responses are spike counts, and this share of the stimuli drives each unit
    null: bool = False  # the responses have nothing to do with the models
    run_baseline: float = 0.0  # each repeat is a run, in which every unit has a baseline of this SD
    shared_stimuli: int | None = None  # all subjects see this many, and each an equal part of the rest


DESIGNS = {
    "plain": Design(),
    "grouped": Design(stimuli=160, group_size=4),
    "ten groups": Design(datasets=300, stimuli=120, group_size=12),
    "ten groups, weak": Design(datasets=300, stimuli=120, group_size=12, features=200, feature_noise=10.0),
    "ten groups, null": Design(datasets=300, stimuli=120, group_size=12, null=True),
    "four subjects": Design(datasets=200, stimuli=80, subjects=4, units=8),
    "four new subjects": Design(datasets=200, stimuli=80, subjects=4, units=8, subject_spread=0.3),
    "wide and weak": Design(features=200, feature_noise=10.0),
    "15 layers": Design(datasets=300, stimuli=80, layers=15),
    "sparse spikes": Design(stimuli=200, driving_share=0.05),
    "sparse spikes, null": Design(stimuli=200, driving_share=0.05, null=True),
    "run baselines": Design(run_baseline=1.0),
    "partly shared stimuli": Design(datasets=300, stimuli=190, subjects=4, units=8, shared_stimuli=30),
}


def simulate(design, seed):
    """A recording, two distinct but equally good models of it, and a clearly worse one."""
    fixed, random = np.random.RandomState(0), np.random.RandomState(seed + 1)
    n, groups = design.stimuli, np.arange(design.stimuli) // design.group_size

    def draw(width):
        """Members of a group share most of their variance."""
        return 0.8 * random.randn(groups[-1] + 1, width)[groups] + 0.6 * random.randn(n, width)

    latent, units = draw(LATENTS), design.units * design.subjects
    tuning = np.tile(fixed.randn(LATENTS, design.units), design.subjects) / np.sqrt(LATENTS)
    noise = np.repeat(np.exp(design.subject_spread * random.randn(design.subjects)), design.units)
    drive = (draw(LATENTS) if design.null else latent) @ tuning + 0.4 * noise * draw(units)
    responses = drive[:, None] + noise * random.randn(n, 4, units)
    if design.driving_share:
        driven = drive > stats.norm.isf(design.driving_share) * np.sqrt(np.square(tuning).sum(0) + 0.4**2)
        responses = random.poisson(np.where(driven, 5.0, 0.02)[:, None], responses.shape).astype(float)
    if design.run_baseline:
        responses += design.run_baseline * random.randn(1, 4, units)
    if design.shared_stimuli:
        seen = np.arange(n)[:, None] % design.subjects == np.arange(units) // design.units
        seen[: design.shared_stimuli] = True
        responses = np.where(seen[:, None], responses, np.nan)
    recording = calcarine.Recording.from_arrays(
        np.arange(n, dtype=np.uint16).view(np.uint8).reshape(n, 1, 2),
        responses,
        ("stimulus", "repeat", "unit"),
        groups=groups,
        subjects=np.arange(units) // design.units,
    )
    mixing = fixed.randn(LATENTS, design.features)
    signal = latent @ mixing
    recipes = [(signal, 1), (signal, 1), (latent[:, :2] @ mixing[:2], 1.5)]
    return recording, [
        {
            f"layer{depth}": clean + level * design.feature_noise * draw(design.features)
            for depth in range(design.layers)
        }
        for clean, level in recipes
    ]


def trial(design, metric, seed, with_worse):
    """The first model's score and interval, and whether it is called different from each of the others."""
    recording, models = simulate(design, seed)
    models = models if with_worse else models[:2]
    target = LoadedDataset(recording)
    reduced = [{name: Layer.from_array(features, name) for name, features in model.items()} for model in models]
    results = [evaluate(metric, layers, target) for layers in reduced]
    first, *others = map(Estimate.from_result, results)
    equal, *worse = (first.plus(other, -1) for other in others)
    values = [float(results[0][name]) for name in ("score", "ci_low", "ci_high")]
    return [*values, abs(equal.mean) > equal.margin(), worse[0].mean > worse[0].margin() if worse else np.nan]


def rates(design, metric_name, count, first_seed=0):
    """The truth, and the shares of intervals that hold it, of false differences, and of true ones found."""
    metric = LoadedMetric.of(metric_name).metric
    trials = [trial(design, metric, first_seed + index, index < POWER_DATASETS) for index in range(count)]
    score, low, high, false, found = np.array(trials).T
    truth = score.mean()
    return truth, np.mean((low <= truth) & (truth <= high)), false.mean(), np.nanmean(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, help="in place of each design's own number")
    parser.add_argument("--first-seed", type=int, default=0, help="to repeat a design on other datasets")
    parser.add_argument("--metrics", nargs="+", default=["pls", "ridge", "rsa"])
    parser.add_argument("--designs", nargs="+", default=list(DESIGNS), choices=DESIGNS)
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    cases = list(product(options.designs, options.metrics))
    counts = {name: options.datasets or design.datasets for name, design in DESIGNS.items()}
    print(
        "| design | datasets | metric | true score | intervals that hold it | equal models split | better model found |"
    )
    print("|---" * 7 + "|")
    with ProcessPoolExecutor(options.jobs, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        work = [
            pool.submit(rates, DESIGNS[design], metric, counts[design], options.first_seed) for design, metric in cases
        ]
        for (design, metric), job in zip(cases, work, strict=True):
            truth, *shares = job.result()
            percents = " | ".join(f"{share:.1%}" for share in shares)
            print(f"| {design} | {counts[design]} | `{metric}` | {truth:.2f} | {percents} |", flush=True)


if __name__ == "__main__":
    main()
