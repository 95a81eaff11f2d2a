"""Correct digits of the least accurate coefficient on NIST's linear problems, beside NumPy's lstsq.

Targets: as many digits as lstsq on every problem, and 12 on Longley.
"""

import argparse
import math
import re
from pathlib import Path

import numpy as np

from pai_torch.models import BayesianLinearRegression

_NUM_HEADER_LINES, _NUM_CERTIFIED_DIGITS = 60, 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-directory", type=Path, required=True)
    for path in sorted((parser.parse_args().data_directory / "nist").glob("*.dat")):
        certified = np.array(re.findall(r"^\s+B\d+\s+(\S+)", path.read_text(), re.MULTILINE), dtype=float)
        rows = np.loadtxt(path, skiprows=_NUM_HEADER_LINES)
        y, X = rows[:, 0], rows[:, 1:] if rows.shape[1] > 2 else rows[:, 1:] ** np.arange(1, len(certified))
        model = BayesianLinearRegression(prior_std=math.inf).fit(X, y)
        estimates = [model.intercept_, *model.coef_], np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[0]
        errors = np.abs(np.array(estimates) / certified - 1).max(1)
        own, peer = -np.log10(errors.clip(min=10.0**-_NUM_CERTIFIED_DIGITS))
        print(f"{path.stem}: {own:.1f} digits; lstsq {peer:.1f}")


if __name__ == "__main__":
    main()
