"""The time and the peak memory of a fresh Python process, on this checkout's code."""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_process(arguments: list[str], timeout: float) -> tuple[str | None, float, float]:
    """Return the output, which is None after a timeout, the seconds and the peak gigabytes."""
    start_time = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        ) as process,
    ):
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        timer.cancel()
        seconds = time.perf_counter() - start_time
        if status and seconds < timeout:
            errors.seek(0)
            raise RuntimeError(f"{shlex.join(arguments)} failed:\n{errors.read()}")
    return None if status else output, seconds, usage.ru_maxrss / 1e6
