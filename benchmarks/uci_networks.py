"""Test scores of the default networks on the UCI tables.

Targets: MC dropout and the ensemble each beat their published NLL. The best family beats the best published network on
every table by 0.1 nats, with 90% intervals that cover 87 to 93% of all test rows.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.uci_tables import NUM_SPLITS, iterate_splits, read_table
from pai_torch.core.errors import ConvergenceWarning
from pai_torch.core.scores import compute_scores
from pai_torch.models import BayesianNeuralNetworkRegressor, DeepEnsembleRegressor, MCDropoutRegressor

_FAMILIES = {
    "ensemble": DeepEnsembleRegressor,
    "dropout": MCDropoutRegressor,
    "svi": BayesianNeuralNetworkRegressor,
    "hmc": partial(BayesianNeuralNetworkRegressor, method="hmc"),
}
_NUM_MCMC_SPLITS = 5
# From the repository of Gal and Ghahramani, and from Lakshminarayanan et al. (2017).
_PUBLISHED_NLLS = {
    "dropout": {"yacht": 1.25, "energy": 1.21, "concrete": 2.93, "power": 2.80},
    "ensemble": {"yacht": 1.18, "energy": 1.38, "concrete": 3.06},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-directory", type=Path, required=True)
    parser.add_argument("--families", nargs="+", choices=_FAMILIES, default=list(_FAMILIES))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    for family in arguments.families:
        coverages = []
        for name, num_splits in NUM_SPLITS.items():
            (X, y), records = read_table(arguments.data_directory, name), []
            for seed, (train, test) in enumerate(
                iterate_splits(len(y), _NUM_MCMC_SPLITS if family == "hmc" else num_splits)
            ):
                start_time = time.process_time()
                model = _FAMILIES[family](random_state=seed).fit(X[train], y[train])
                facts = {"seconds": time.process_time() - start_time, "converged": model.converged_}
                records.append(compute_scores(model.predict_distribution(X[test]), y[test]) | facts)
                coverages += [records[-1]["coverage"]] * len(test)
            scores = pd.DataFrame(records)
            published = {key: nlls[name] for key, nlls in _PUBLISHED_NLLS.items() if name in nlls}
            print(
                f"{family}, {name}: NLL {scores.nll.mean():.2f} ± {scores.nll.sem():.2f} (published: {published}); "
                f"RMSE {scores.rmse.mean():.2f}; coverage {scores.coverage.mean():.1%}; "
                f"{scores.seconds.mean():.1f} CPU s; {scores.converged.sum()} of {len(scores)} converged",
                flush=True,
            )
        print(f"{family}: coverage over all test rows {sum(coverages) / len(coverages):.1%}", flush=True)


if __name__ == "__main__":
    main()
