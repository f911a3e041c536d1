"""Runs that are killed, race or fill the disk. Each is a fork of this process, which imports torch once.

Usage: python mishaps.py kills|race|full REGISTRY
"""

import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
from pathlib import Path

import calcarine

KILLS_IN_A_ROW = ("features", "cells", "features", "index", "cells", "leaderboard.nc")


def run(out):
    os.environ["CALCARINE_HOME"] = f"{out}-home"
    return calcarine.run("lab", registry=sys.argv[2], out=out, device="cpu")


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode


def run_until_killed(out, place, writes, delay):
    """Die at the rename that ends some write to that place, or a moment later, amid whatever comes next."""

    def watch(event, arguments):
        nonlocal writes
        if event == "os.rename" and place in Path(arguments[1]).parts and (writes := writes - 1) == 0:
            if not delay:
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    sys.addaudithook(watch)
    run(out)
    os._exit(0)


def kills():
    chance, killed, trial = random.Random(0), 0, 0
    while killed < 20:
        out, trial = f"trial{trial}", trial + 1
        for place in KILLS_IN_A_ROW:
            writes = 1 if place == "leaderboard.nc" else chance.randint(1, 3)
            delay = chance.choice([0, chance.uniform(0, 0.01), chance.uniform(0, 0.1)])
            code = exit_code(forked(run_until_killed, out, place, writes, delay))
            assert code in (0, -signal.SIGKILL)
            killed += code != 0
        run(out)
    print(killed)


def race():
    assert [exit_code(process) for process in [forked(run, "shared"), forked(run, "shared")]] == [0, 0]


def run_with_small_files(limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        print(*set(run(f"full{limit}")["reason"].values.flat), flush=True)
    except calcarine.CalcarineError as error:
        print(error, flush=True)


def full():
    """A limit on file size fails writes part-way, as a full disk does: first all of them, then only large ones."""
    for limit in (200, 8_000, 20_000):
        assert exit_code(forked(run_with_small_files, limit)) == 0
        assert not [*Path().glob(f"full{limit}*/**/*.part")]
        run(f"full{limit}")


if __name__ == "__main__":
    run("unbroken")
    {"kills": kills, "race": race, "full": full}[sys.argv[1]]()
