"""Run one side of a benchmark and print its measurements as JSON.

A side is a function that prepares its inputs and returns the work to time. The work returns named answers.
"""

import json
import pkgutil
import resource
import sys
import tempfile
import time

import xarray as xr

from calcarine.cli import shorten_spin_waits

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # xarray puts off its imports, Dask's among them, until the first file is written.
        xr.Dataset({"x": ("x", [1.0])}).to_netcdf(f"{folder}/imports.nc")
    side, *arguments = sys.argv[1].split()
    if arguments[-1:] == ["--as-command"]:  # with the threads set as `calcarine run` sets them
        shorten_spin_waits()
        arguments.pop()
    work = pkgutil.resolve_name(side)(*arguments)
    start = time.perf_counter()
    answers = work()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"seconds": seconds, "peak_bytes": peak, "note": answers.pop("note", ""), "answers": answers}))
