"""The start-up of a local worker. It imports little, so that it takes effect before torch has loaded."""

import os
import signal
import threading
from contextlib import suppress

import psutil


def follow(parent: int) -> None:
    """Leave Ctrl-C to the run, and end when it ends, even if it was killed."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
