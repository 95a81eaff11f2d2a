"""The time that networks take to reach a peer's test NLL, on the first split of three UCI tables.

Targets: five members train in at most 1.5 times the time of one. The ensemble reaches a plain PyTorch loop's NLL in a
quarter of its time, and Bayes by backprop reaches that of Pyro's AutoNormal in a fifth.

A peer has our layer sizes, batch size and validation fraction, and the better of two learning rates. Its time is that
of its training steps up to its best validation. Ours is that of a whole `fit`, at the first `max_steps` of 50, 100,
200, ... that reaches the peer's NLL.
"""

import argparse
import itertools
import math
import statistics
import time
import warnings
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import nn

from benchmarks.uci_tables import iterate_splits, read_table
from pai_torch.core.scores import compute_nll
from pai_torch.models import BayesianNeuralNetworkRegressor, DeepEnsembleRegressor

_BATCH_SIZE, _NUM_INTERVAL_STEPS, _MAX_NUM_INTERVALS, _MAX_NUM_STALLED_INTERVALS = 64, 100, 40, 8


def build_network(num_features, width):
    return nn.Sequential(
        nn.Linear(num_features, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2)
    )


def build_normal(outputs):
    return dist.Normal(outputs[..., 0], nn.functional.softplus(outputs[..., 1]) + 1e-4, validate_args=False)


def build_plain_ensemble(X, y, learning_rate):
    networks = [build_network(X.shape[1], 64) for _ in range(5)]
    optimizers = [torch.optim.Adam(network.parameters(), learning_rate) for network in networks]

    def step():
        for network, optimizer in zip(networks, optimizers, strict=True):
            rows = torch.randint(len(y), (_BATCH_SIZE,))
            optimizer.zero_grad()
            (-build_normal(network(X[rows])).log_prob(y[rows]).mean()).backward()
            optimizer.step()

    return step, lambda inputs: torch.stack([network(inputs) for network in networks])


def build_pyro_network(X, y, learning_rate):
    pyro.clear_param_store()
    network = build_network(X.shape[1], 32)
    initial = {name: x.detach() for name, x in network.named_parameters()}

    def program():
        weights = {
            name: pyro.sample(name, dist.Normal(torch.zeros_like(x), 1.0).to_event()) for name, x in initial.items()
        }
        with pyro.plate("rows", len(y), subsample_size=_BATCH_SIZE) as rows:
            pyro.sample("y", build_normal(torch.func.functional_call(network, weights, X[rows])), obs=y[rows])

    guide = AutoNormal(program, init_loc_fn=init_to_value(values=initial), init_scale=0.01)
    svi = SVI(program, guide, pyro.optim.Adam({"lr": learning_rate}), TraceMeanField_ELBO())
    return svi.step, lambda inputs: torch.stack(
        [torch.func.functional_call(network, guide(), inputs) for _ in range(64)]
    )


def run_peer(build, X, y, train, test):
    """Return the test NLL and the seconds at the best validation."""
    X = torch.tensor((X - X[train].mean(0)) / X[train].std(0)).float()
    scale, y = y[train].std(), torch.tensor((y - y[train].mean()) / y[train].std()).float()
    held_out, train, records = train[: round(0.15 * len(train))], train[round(0.15 * len(train)) :], []
    for learning_rate in (1e-2, 3e-3):
        torch.manual_seed(0)
        (step, predict), seconds, history = build(X[train], y[train], learning_rate), 0.0, []
        for _ in range(_MAX_NUM_INTERVALS):
            start_time = time.perf_counter()
            for _ in range(_NUM_INTERVAL_STEPS):
                step()
            seconds += time.perf_counter() - start_time
            with torch.no_grad():
                log_probs = build_normal(predict(X)).log_prob(y)
            losses = math.log(len(log_probs) * scale) - log_probs.logsumexp(0)
            history.append((float(losses[held_out].mean()), float(losses[test].mean()), seconds))
            if min(history) not in history[-_MAX_NUM_STALLED_INTERVALS:]:
                break
        records += history
    return min(records)[1:]


def time_fit(model, X, y):
    start_time = time.perf_counter()
    model.fit(X, y)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-directory", type=Path, required=True)
    parser.add_argument("--tables", nargs="+", default=["yacht", "energy", "concrete"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    pyro.enable_validation(False)
    for name in arguments.tables:
        X, y = read_table(arguments.data_directory, name)
        train, test = next(iterate_splits(len(y), 1))
        options = {"validation_fraction": 0, "max_steps": 1000, "random_state": 0}
        one, five = (
            statistics.median(
                time_fit(DeepEnsembleRegressor(num_members=count, **options), X[train], y[train]) for _ in range(3)
            )
            for count in (1, 5)
        )
        print(f"{name}: 1,000 steps of five members {five:.2f} s, of one {one:.2f} s: {five / one:.2f} (target 1.5)")
        for family, build, target in (
            (DeepEnsembleRegressor, build_plain_ensemble, 0.25),
            (BayesianNeuralNetworkRegressor, build_pyro_network, 0.2),
        ):
            peer_nll, peer_seconds = run_peer(build, X, y, train, test)
            for max_steps in itertools.takewhile(lambda x: x < 20_000, (50 * 2**power for power in itertools.count())):
                model = family(max_steps=max_steps, random_state=0)
                seconds = time_fit(model, X[train], y[train])
                if (nll := compute_nll(model.predict_distribution(X[test]), y[test])) <= peer_nll or model.converged_:
                    break
            print(
                f"{name}: {family.__name__} NLL {nll:.2f} in {seconds:.2f} s, "
                f"peer {peer_nll:.2f} in {peer_seconds:.2f} s: {seconds / peer_seconds:.2f} (target {target})"
                + ", NOT REACHED"
                * (nll > peer_nll),
                flush=True,
            )


if __name__ == "__main__":
    main()
