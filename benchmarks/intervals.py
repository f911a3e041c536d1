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

import calcarine
from calcarine.compute import Compute
from calcarine.data.images import Stimuli
from calcarine.extraction.extract import reduce_array
from calcarine.registry import Registry
from calcarine.results.uncertainty import Estimate
from calcarine.running.ready import ReadyMetric
from calcarine.scoring.evaluate import evaluate
from calcarine.scoring.target import Target

LATENTS = 6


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


DESIGNS = {
    "plain": Design(),
    "grouped": Design(stimuli=160, group_size=4),
    "four subjects": Design(datasets=200, stimuli=80, subjects=4, units=8),
    "four new subjects": Design(datasets=200, stimuli=80, subjects=4, units=8, subject_spread=0.3),
    "wide and weak": Design(features=200, feature_noise=10.0),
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
    responses = (latent @ tuning + 0.4 * noise * draw(units))[:, None] + noise * random.randn(n, 4, units)
    recording = calcarine.Recording.from_arrays(
        np.arange(n, dtype=np.uint16).view(np.uint8).reshape(n, 1, 2),
        responses,
        ("stimulus", "repeat", "unit"),
        groups=groups,
        subjects=np.arange(units) // design.units,
    )
    mixing = fixed.randn(LATENTS, design.features)
    signal = latent @ mixing
    models = [signal + design.feature_noise * draw(design.features) for _ in range(2)]
    return recording, [*models, latent[:, :2] @ mixing[:2] + 1.5 * design.feature_noise * draw(design.features)]


def trial(design, metric, seed):
    """The first model's score and interval, and whether it is called different from each of the others."""
    recording, models = simulate(design, seed)
    compute = Compute(torch.device("cpu"), 0)
    target = Target(recording, Stimuli.survey(recording.pictures), compute.device)
    layers = [reduce_array("layer", features, compute) for features in models]
    results = [evaluate(metric, ["layer"], {"layer": layer}.get, target) for layer in layers]
    first, equal, worse = map(Estimate.from_result, results)
    leads = [first.plus(other, -1) for other in (equal, worse)]
    values = [float(results[0][name]) for name in ("score", "ci_low", "ci_high")]
    return [*values, abs(leads[0].mean) > leads[0].margin(), leads[1].mean > leads[1].margin()]


def rates(design, metric_name, count):
    """The truth, and the shares of intervals that hold it, of false differences, and of true ones found."""
    metric = ReadyMetric.load(Registry().choose("metrics", metric_name)).metric
    score, low, high, false, found = np.array([trial(design, metric, seed) for seed in range(count)]).T
    truth = score.mean()
    return truth, np.mean((low <= truth) & (truth <= high)), false.mean(), found.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, help="in place of each design's own number")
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
        work = [pool.submit(rates, DESIGNS[design], metric, counts[design]) for design, metric in cases]
        for (design, metric), job in zip(cases, work, strict=True):
            truth, *shares = job.result()
            percents = " | ".join(f"{share:.1%}" for share in shares)
            print(f"| {design} | {counts[design]} | `{metric}` | {truth:.2f} | {percents} |", flush=True)


if __name__ == "__main__":
    main()
