"""Print a Markdown row of times for each feature and size. Each measurement is a fresh process.

The library's time and the peer's are for the call alone. In brackets is the peer's process up to its first result.
That compares with our command, which also saves and draws. The memory is the highest of our interfaces.
"""

import argparse
import contextlib
import json
import shlex
import tempfile
import time

from benchmarks.processes import ROOT, run_process
from benchmarks.sweep.features import FEATURES

_INTERFACES = "library", "command", "script", "peer"


def measure_interface(name: str, size: int, interface: str, timeout: float) -> tuple[str, float]:
    """Return a table cell and the peak gigabytes."""
    feature, role = FEATURES[name], "job" if interface == "library" else interface
    if not getattr(feature, role):
        return "", 0.0
    if role in ("job", "peer"):
        arguments = ["-m", "benchmarks.sweep.worker", name, role, str(size)]
    else:
        words = shlex.split(feature.command.format(size=size)) + ["--force"] * (name != "optimize")
        script_path = ROOT / "scripts" / f"{feature.script}.py"
        arguments = ["-m", "pai_torch", *words] if role == "command" else [str(script_path), *words[1:]]
    start_time = time.time()
    output, seconds, gigabytes = run_process(arguments, timeout)
    prefix = f"{feature.peer_name}: " * (role == "peer")
    if output is None:
        return f"{prefix}over {timeout:g}", gigabytes
    if role in ("command", "script"):
        return f"{seconds:.3g}", gigabytes
    result = json.loads(output.splitlines()[-1])
    suffix = f" ({result['end_time'] - start_time:.3g})" * (role == "peer")
    return f"{prefix}{result['seconds']:.3g}{suffix}", gigabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="FEATURE", choices=FEATURES)
    parser.add_argument("--interfaces", nargs="+", choices=_INTERFACES, default=_INTERFACES)
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=("small", "large"))
    parser.add_argument("--timeout", type=float, default=120, help="Seconds for each process.")
    options = parser.parse_args()
    help_seconds, import_seconds = (
        min(run_process(arguments, options.timeout)[1] for _ in range(3))
        for arguments in (["-m", "pai_torch", "--help"], ["-c", "import torch"])
    )
    print(f"--help takes {help_seconds:.2f} s: {help_seconds / import_seconds:.2f} of torch's import (target: 0.25).\n")
    print(f"| Feature | Size | {' | '.join(map(str.title, options.interfaces))} | Peak GB |")
    print("|---" * (3 + len(options.interfaces)) + "|")
    for name in options.features or FEATURES:
        for label in options.sizes:
            size = FEATURES[name].sizes[label == "large"]
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                FEATURES[name].write_inputs(size)
                results = {x: measure_interface(name, size, x, options.timeout) for x in options.interfaces}
            cells = " | ".join(cell for cell, _ in results.values())
            gigabytes = max((value for key, (_, value) in results.items() if key != "peer"), default=0)
            print(f"| {name} | {size:,} {FEATURES[name].unit} | {cells} | {gigabytes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
