"""Run one side of a benchmark and print its measurements as JSON.

A side is a function that prepares its inputs and returns the work to time. The work returns named answers.
"""

import json
import pkgutil
import resource
import sys
import time

if __name__ == "__main__":
    work = pkgutil.resolve_name(sys.argv[1])()
    start = time.perf_counter()
    answers = work()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"seconds": seconds, "peak_bytes": peak, "note": answers.pop("note", ""), "answers": answers}))
