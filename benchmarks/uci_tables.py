"""The UCI regression tables, with the splits of the literature."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

NUM_SPLITS = {"yacht": 20, "energy": 20, "concrete": 20, "power": 5}


def read_table(data_directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    rows = np.loadtxt(data_directory / "uci" / f"{name}.csv", delimiter=",", skiprows=1)
    return rows[:, :-1], rows[:, -1]


def iterate_splits(num_rows: int, num_splits: int) -> Iterator[list[np.ndarray]]:
    """Yield the training rows and the test rows."""
    random = np.random.RandomState(1)
    for _ in range(num_splits):
        yield np.split(random.choice(range(num_rows), num_rows, replace=False), [round(0.9 * num_rows)])
