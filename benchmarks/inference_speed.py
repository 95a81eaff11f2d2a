"""`infer_posterior` beside the NUTS of Pyro and of NumPyro on posteriordb, each run in a fresh process.

Targets: means within 0.1 reference deviations and deviations within 10%; a converged answer 20x sooner than Pyro and
2x sooner than NumPyro; on long runs, 100x and 2x their bulk ESS per second.

Our time includes the diagnostics, and the peers' does not. NumPyro counts with the better of its diagonal and dense
mass matrices. Pyro has a dense one, and counts at its time even if it has not converged.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.posteriordb_models import MODEL_NAMES, build_program, measure_errors, read_record

_LONG_MIN_ESS = 50_000
_NUM_PYRO_CHAINS, _NUM_PYRO_SAMPLES, _PYRO_TIMEOUT = 2, 700, 60


def prepare_sampler(sampler: str, name: str, data: dict[str, Any], size: int) -> Any:
    """Import the sampler, and return a function that gives (chain, sample, ...) arrays. `size` is an ESS or a count."""
    if sampler.startswith("numpyro"):
        import jax
        import numpyro

        numpyro.set_host_device_count(4)
        program = build_program(name, data, numpyro, numpyro.distributions, jax.numpy.asarray)
        is_dense = sampler.endswith("dense")
        # The regularization swamps a posterior variance of 1e-6.
        kernel = numpyro.infer.NUTS(program, dense_mass=is_dense, regularize_mass_matrix=not is_dense)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=size // 4, num_chains=4, progress_bar=False)
        return lambda: mcmc.run(jax.random.key(0)) or {key: np.asarray(x) for key, x in mcmc.get_samples(True).items()}
    import pyro
    import torch

    program = build_program(name, data, pyro, pyro.distributions, torch.as_tensor)
    if sampler == "own":
        from pai_torch.inference import infer_posterior

        return lambda: {key: x.numpy() for key, x in infer_posterior(program, min_ess=size, seed=0).samples.items()}
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    kernel = pyro.infer.NUTS(program, full_mass=True)
    mcmc = pyro.infer.MCMC(kernel, size, 300, num_chains=_NUM_PYRO_CHAINS, mp_context="fork", disable_progbar=True)
    return lambda: mcmc.run() or {key: x.numpy() for key, x in mcmc.get_samples(group_by_chain=True).items()}


def run_worker(data_directory: Path, sampler: str, name: str, size: int) -> None:
    record, start_time = read_record(data_directory, name), time.perf_counter()
    run = prepare_sampler(sampler, name, record["data"], size)
    import_time = time.perf_counter()
    samples = run()
    end_time = time.perf_counter()
    from arviz_stats.base import array_stats

    columns = np.concatenate([x.reshape(*x.shape[:2], -1) for x in samples.values()], -1).transpose(2, 0, 1)
    ess, tail = array_stats.ess(columns).min(), array_stats.ess(columns, method="tail", prob=(0.05, 0.95)).min()
    result = {
        "seconds": end_time - import_time,
        "total_seconds": end_time - start_time,
        "ess": float(ess),
        "num_samples": columns[0].size,
        "converged": bool(min(ess, tail) >= 1000 and array_stats.rhat(columns).max() < 1.01),
        "errors": measure_errors(samples, record["reference"]) if sampler == "own" else None,
    }
    print(json.dumps(result))


def measure(data_directory: Path, name: str, sampler: str, size: int) -> dict[str, Any]:
    """After a timeout, return bounds that favor the peer."""
    command = [sys.executable, "-m", __spec__.name, "--data-directory", data_directory, "--worker", sampler, name, size]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            return json.loads(process.communicate(timeout=_PYRO_TIMEOUT if sampler == "pyro" else None)[0])
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    return {"seconds": _PYRO_TIMEOUT - 5, "total_seconds": _PYRO_TIMEOUT, "ess": 2 * _NUM_PYRO_CHAINS * size}


def compare_model(data_directory: Path, name: str) -> dict[str, float]:
    run = partial(measure, data_directory, name)
    own, pyro, long_run = run("own", 1000), run("pyro", _NUM_PYRO_SAMPLES), run("own", _LONG_MIN_ESS)
    short_runs = {sampler: run(sampler, 4000) for sampler in ("numpyro", "numpyro_dense")}
    numpyro = min(short_runs.values(), key=lambda x: (not x["converged"], x["seconds"]))
    # A matrix that is ten times less efficient on the short run is not tried on the long one.
    samplers = [key for key, x in short_runs.items() if x["ess"] > max(y["ess"] for y in short_runs.values()) / 10]
    peer_rate = max(x["ess"] / x["seconds"] for x in (run(sampler, long_run["num_samples"]) for sampler in samplers))
    rate = long_run["ess"] / long_run["seconds"]
    print(
        f"{name}: errors {own['errors'][0]:.3f} and {own['errors'][1]:.1%}, converged {own['converged']}; "
        f"{own['seconds']:.2f} s ({own['total_seconds']:.1f} with imports), NumPyro {numpyro['seconds']:.2f} "
        f"({numpyro['total_seconds']:.1f}), Pyro {'' if 'converged' in pyro else 'over '}{pyro['seconds']:.0f}; "
        f"ESS/s {rate:.0f}, NumPyro {peer_rate:.0f}, Pyro {pyro['ess'] / pyro['seconds']:.0f}",
        flush=True,
    )
    ratios = {"ESS/s over NumPyro": rate / peer_rate, "ESS/s over Pyro": rate * pyro["seconds"] / pyro["ess"]}
    for label, peer in (("NumPyro", numpyro), ("Pyro", pyro)):
        ratios[f"Sooner than {label}"] = peer["seconds"] / own["seconds"]
        ratios[f"Sooner than {label}, with imports"] = peer["total_seconds"] / own["total_seconds"]
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-directory", type=Path, required=True)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        warnings.simplefilter("ignore")
        run_worker(arguments.data_directory, *arguments.worker[:2], int(arguments.worker[2]))
        return
    ratios = defaultdict(list)
    for name in MODEL_NAMES:
        for label, ratio in compare_model(arguments.data_directory, name).items():
            ratios[label].append(ratio)
    for label, values in ratios.items():
        print(
            f"{label}: {statistics.geometric_mean(values):.1f}x in the geometric mean, and at least {min(values):.1f}x"
        )


if __name__ == "__main__":
    main()
