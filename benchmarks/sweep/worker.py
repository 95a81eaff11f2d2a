"""One library call or one peer in a fresh process: `python -m benchmarks.sweep.worker FEATURE job|peer SIZE`."""

import json
import sys
import time
import timeit

from benchmarks.sweep.features import FEATURES

# A shorter call is repeated, since the first one also pays for lazy imports.
_MAX_REPEATED_SECONDS = 4


def main() -> None:
    name, role, size = sys.argv[1:]
    call = getattr(FEATURES[name], role)(int(size))
    seconds, end_time = timeit.timeit(call, number=1), time.time()
    if seconds < _MAX_REPEATED_SECONDS:
        seconds = min(seconds, *timeit.repeat(call, number=1, repeat=1 if seconds > 1 else 3))
    print(json.dumps({"seconds": seconds, "end_time": end_time}))


if __name__ == "__main__":
    main()
