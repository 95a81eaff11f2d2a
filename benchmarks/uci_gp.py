"""Test scores of the default GP on the UCI tables.

Targets: an NLL at or below the best reference, on the reference's splits, and 90% intervals that cover 87 to 93%.
"""

import argparse
import time
from pathlib import Path

import pandas as pd

from benchmarks.uci_tables import NUM_SPLITS, iterate_splits, read_table
from pai_torch.core.scores import compute_scores
from pai_torch.models import GPRegressor

# The best NLL of scikit-learn's Matérn GP and BoTorch's SingleTaskGP on the first three splits, and of MC dropout (Gal
# and Ghahramani) and deep ensembles (Lakshminarayanan et al.) on all.
_GP_NLLS = {"yacht": -0.01, "energy": 0.68, "concrete": 2.93}
_NETWORK_NLLS = {"yacht": 1.18, "energy": 1.21, "concrete": 2.93, "power": 2.80}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-directory", type=Path, required=True)
    data_directory, coverages = parser.parse_args().data_directory, []
    for name, num_splits in NUM_SPLITS.items():
        (X, y), records = read_table(data_directory, name), []
        for train, test in iterate_splits(len(y), num_splits):
            start_time = time.perf_counter()
            model = GPRegressor(random_state=0).fit(X[train], y[train])
            seconds = time.perf_counter() - start_time
            records.append(compute_scores(model.predict_distribution(X[test]), y[test]) | {"seconds": seconds})
            coverages += [records[-1]["coverage"]] * len(test)
        scores = pd.DataFrame(records)
        print(
            f"{name}: NLL {scores.nll.mean():.2f} ± {scores.nll.sem():.2f} (networks {_NETWORK_NLLS[name]}); "
            f"first three splits {scores.nll[:3].mean():.2f} (GPs {_GP_NLLS.get(name)}); "
            f"RMSE {scores.rmse.mean():.2f}; coverage {scores.coverage.mean():.1%}; {scores.seconds.mean():.1f} s",
            flush=True,
        )
    print(f"Coverage over all test rows: {sum(coverages) / len(coverages):.1%}")


if __name__ == "__main__":
    main()
