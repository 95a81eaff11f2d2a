"""The encoding of one column of a table as features."""

import re
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pai_torch.io.tables import ColumnParser

type Array = NDArray[np.float64]
type ColumnKind = Literal["number", "date", "text"]

NUM_IMPUTATIONS = 32
# Less frequent levels share one feature.
_MAX_NUM_LEVELS = 100
_IDENTIFIER_NAME = re.compile(r"(.*[\W_])?id|index|row|unnamed: \d+|column \d+|", re.IGNORECASE)


@dataclass(frozen=True)
class ColumnEncoding:
    """A cell becomes a code, and a code becomes features. A code is a number, a day, an index in `levels`, or NaN.

    `levels` are in descending frequency. `fill_value` replaces a missing number, beside an indicator, if training had
    any. `imputations` are codes that represent the training rows, for cells of a kind that training did not have.
    `missing_variance` is added to a regression's prediction where `fill_value` was used.
    """

    name: str
    kind: ColumnKind
    levels: list[str]
    fill_value: float | None
    imputations: Array
    missing_variance: float = 0.0

    @classmethod
    def from_cells(cls, cells: pd.Series, kind: ColumnKind, parser: ColumnParser, seed: int) -> tuple[Self, Array]:
        """Return the encoding, and the codes of `cells`."""
        levels = (
            list(parser.parse_levels(cells).value_counts().sort_index().nlargest(len(cells)).index)
            if kind == "text"
            else []
        )
        codes = cls(str(cells.name), kind, levels, None, np.empty(0)).parse_codes(cells, parser)
        present = codes[~np.isnan(codes)]
        probabilities = (np.random.default_rng(seed).permutation(NUM_IMPUTATIONS) + 0.5) / NUM_IMPUTATIONS
        imputations = np.quantile(present, probabilities, method="inverted_cdf")
        fill_value = float(present.mean()) if len(present) < len(codes) else None
        return cls(str(cells.name), kind, levels, fill_value, imputations), codes

    @property
    def feature_names(self) -> list[str]:
        if self.kind != "text":
            return [self.name] + [f"{self.name} is missing"] * (self.fill_value is not None)
        levels = [level or "(empty)" for level in self.levels[:_MAX_NUM_LEVELS]]
        return [f"{self.name} = {level}" for level in levels + ["(other)"] * (len(self.levels) > _MAX_NUM_LEVELS)]

    @property
    def spread_inflation(self) -> float:
        """The variance of a new level's effect around the mean of the known ones, over their own variance."""
        return (len(self.levels) + 1) / max(1, len(self.levels) - 1) if self.levels else 1.0

    def parse_codes(self, cells: pd.Series, parser: ColumnParser) -> Array:
        if self.kind != "text":
            return parser.parse_numbers(cells) if self.kind == "number" else parser.parse_dates(cells)
        indices = pd.Index(self.levels).get_indexer(parser.parse_levels(cells))
        return np.where(indices < 0, np.nan, indices)

    def find_unknown(self, codes: Array) -> NDArray[np.bool_]:
        """Mark unseen levels, and missing cells where training had none."""
        return np.isnan(codes) & (self.fill_value is None)

    def expand_codes(self, codes: Array) -> NDArray[np.float64 | np.bool_]:
        if self.kind == "text":
            return np.equal.outer(codes.clip(max=_MAX_NUM_LEVELS), np.arange(len(self.feature_names)))
        if self.fill_value is None:
            return codes[:, None]
        return np.column_stack([np.where(np.isnan(codes), self.fill_value, codes), np.isnan(codes)])


def is_identifier(cells: pd.Series, kind: str, parser: ColumnParser) -> bool:
    """Return whether a column names its rows, so that nothing learned from it would apply to new ones."""
    if kind == "date" or len(cells) < 2 or (kind == "number" and not _IDENTIFIER_NAME.fullmatch(str(cells.name))):
        return False
    keys = parser.parse_levels(cells)
    if kind == "number":
        return bool(keys.is_unique and keys.str.isdigit().all())
    return bool(keys.is_unique or keys.nunique() > max(20, 0.8 * (keys != "").sum()))
