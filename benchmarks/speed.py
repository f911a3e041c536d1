"""Calcarine beside each peer on the same work: time, peak memory, and whether the answers agree.

    python benchmarks/speed.py [CASE ...] [--rounds N] [--brainscore-python PYTHON]

Each side runs in a process of its own with an empty cache. Imports are not timed. Use an idle machine.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Case:
    """Sides are `module:function` in this folder, with any arguments. The first is Calcarine.

    Times are divided by that of the quickest side whose function is `bare`, or else by the first side's.
    """

    sides: tuple[str, ...]
    rounds: int = 1
    tolerance: float = 1e-3


def default_job(model, work="ridge", *others):
    """The job beside a bare pass, with its scores held to those that are published."""
    sides = (f"job {model} {work}", f"bare {model} {work}", *others)
    return Case(tuple(f"default_job:{side}" for side in sides), rounds=3, tolerance=1e-6)


IDLE_AND_BUSY = ("default_job:idle", "default_job:beside_a_busy_core")
CASES = {
    "resnet18": default_job("resnet18", "ridge", "in_bfloat16 resnet18 ridge"),
    "mobilenet": default_job("mobilenetv3-small"),
    "six-metrics": default_job("resnet18", "six"),
    "references": default_job("resnet18", "references"),
    "resnet50-core": default_job("resnet50", "core"),
    "vit-core": default_job("vit-small", "core"),
    "busy": Case(tuple(f"{side} --as-command" for side in IDLE_AND_BUSY), rounds=3, tolerance=1e-6),
    "busy-python": Case(IDLE_AND_BUSY, rounds=3, tolerance=1e-6),
    "bfloat16-resnet18": Case(("default_job:in_bfloat16 resnet18 core",)),
    "bfloat16-vit": Case(("default_job:in_bfloat16 vit-small core",)),
    "brainscore-default": Case(("default_job:job resnet18 ridge", "peer_brainscore:default_job")),
    "v4": Case(("v4:pls_brainscore", "v4:bare 4", "v4:bare 8", "v4:five_metrics"), rounds=3),
    "brainscore": Case(("v4:pls_brainscore", "peer_brainscore:five_layers"), tolerance=5e-4),
    "pls": Case(("solvers:pls_fits", "solvers:pls_ikpls", "solvers:pls_sklearn", "solvers:pls_score"), rounds=3),
    "ridge": Case(("solvers:ridge_score", "solvers:ridge_himalaya"), tolerance=0.01),
    "memory": Case(("scale:resnet50_in_4gb", "scale:resnet50_one_block")),
    "stimuli": Case(("scale:ridge_3200", "scale:ridge_32000")),
    "quick": Case(("quick:with_intervals",)),
    "gpu": Case(("scale:resnet50_on_gpu", "scale:resnet50_last_block_on_cpu")),
}


def run_side(side, python):
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"CALCARINE_HOME": home, "CALCARINE_MIRROR": mirror()}
        for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            environment.pop(name, None)  # these would hold the peers' numpy to an older processor's kernels
        command = [python, str(Path(__file__).with_name("measure.py")), side]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def mirror():
    """The caches start empty, but downloads need not be repeated."""
    from calcarine.disk import downloads_folder

    return os.environ.get("CALCARINE_MIRROR") or str(downloads_folder())


def largest(gaps):
    return f"{np.max(gaps):.0e}" if gaps else ""


def gaps_between(runs, others):
    """For each answer that both sides give, the most that it differs between any two of their runs."""
    gaps = defaultdict(list)
    for run, other in product(runs, others):
        for key in run["answers"].keys() & other["answers"].keys():
            gaps[key].append(np.abs(np.subtract(run["answers"][key], other["answers"][key])).max())
    return {key: np.max(gaps[key]) for key in sorted(gaps)}


def report(name, case, rounds, brainscore_python):
    """Print a row for each side, and return a line for each answer that is past the tolerance."""
    runs = {side: [] for side in case.sides}
    for _ in range(rounds or case.rounds):  # interleaved, so that a drift in the machine's speed touches all sides
        for side in case.sides:
            runs[side].append(run_side(side, brainscore_python if side.startswith("peer_brain") else sys.executable))
    seconds = {side: statistics.median(run["seconds"] for run in own) for side, own in runs.items()}
    bare = [time for side, time in seconds.items() if ":bare " in side]
    unit = min(bare, default=seconds[case.sides[0]])
    failures = []
    for side, own in runs.items():
        gaps = gaps_between(own, runs[case.sides[0]]) if side != case.sides[0] else {}
        failures += [f"{name}: {key} differs by {gap:.1e}" for key, gap in gaps.items() if not gap <= case.tolerance]
        if "default_job:bare" in side and not gaps:
            failures.append(f"{name}: none of its scores is published")
        in_scores, in_intervals = (
            largest([gap for key, gap in gaps.items() if ("ci_low" in key) == are_ends]) for are_ends in (False, True)
        )
        times = ", ".join(f"{run['seconds']:.1f}" for run in own)
        print(
            f"| {name} | {side.partition(':')[2]} | {seconds[side]:.2f} | {seconds[side] / unit:.2f} "
            f"| {max(run['peak_bytes'] for run in own) / 1e9:.2f} | {in_scores} | {in_intervals} "
            f"| {times} | {own[0].get('note', '')} |",
            flush=True,
        )
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; by default all that can run")
    parser.add_argument("--brainscore-python", help="the Python of an environment that has the brainscore extra")
    parser.add_argument("--rounds", type=int, help="in place of each case's own number")
    options = parser.parse_args()
    left_out = {"gpu", *([] if options.brainscore_python else ["brainscore", "brainscore-default"])}
    names = options.cases or [name for name in CASES if name not in left_out]
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    print(f"{platform.platform()}, {os.cpu_count()} cores\n")
    print("| case | side | seconds | ratio | peak GB | answers differ by | intervals by | rounds | note |")
    print("|---" * 9 + "|")
    python = options.brainscore_python or sys.executable
    failures = [line for name in names for line in report(name, CASES[name], options.rounds, python)]
    sys.exit("\n".join(["\nThe answers disagree.", *failures]) if failures else 0)


if __name__ == "__main__":
    main()
