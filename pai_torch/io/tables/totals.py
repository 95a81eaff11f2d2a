"""Find the totals rows at the end of a table."""

import math
import re

import pandas as pd

from pai_torch.core.errors import InputError
from pai_torch.io.tables.cells import MISSING_MARKERS, format_cell
from pai_torch.io.tables.names import normalize_name
from pai_torch.io.tables.numbers import match_number
from pai_torch.io.tables.options import TableOptions
from pai_torch.io.tables.parser import ColumnParser

MAX_FOOTER_ROWS = 10
_TOTAL = re.compile(
    r"((grand |sub-? ?)?totals?|totale|totaal|total g[eé]n[eé]ral|summe|gesamt(summe|ergebnis)?|итого|合计|总计|合計)"
    r" ?(\(.*\))?:?"
)
# These labels are also ordinary categories, so a row with one must also have the column sums or means.
_SUMMARY = re.compile(r".*\btotals?\b.*|(sum|all|overall|average|avg|mean|median|min|max|count|std|sd)\b.*")


def find_footer(frame: pd.DataFrame) -> int:
    """Return the position of the first totals row that only totals and notes follow, or `len(frame)`."""
    start = len(frame)
    for position in range(len(frame) - 1, max(0, len(frame) - 1 - MAX_FOOTER_ROWS), -1):
        texts = [format_cell(cell).strip() for cell in frame.iloc[position]]
        filled = {column: text for column, text in enumerate(texts) if text.lower() not in MISSING_MARKERS}
        numbers = {column: number for column, text in filled.items() if (number := match_number(text))}
        labels = [normalize_name(text) for column, text in filled.items() if column not in numbers]
        if len(labels) > 1:
            break
        is_summary = bool(_SUMMARY.fullmatch(labels[0])) if labels else not texts[0]
        is_total = bool(labels and _TOTAL.fullmatch(labels[0]))
        if not numbers:
            continue
        if (is_summary or is_total) and not (is_total and min(filled) not in numbers):
            is_total = position > 1 and all(
                _is_aggregate(frame.iloc[:position, column], number.values, allow_mean=bool(labels))
                for column, number in numbers.items()
            )
        if is_total:
            start = position
        elif not (labels and is_summary):
            break
    return start


def _is_aggregate(series: pd.Series, values_by_mark: dict[str, float], *, allow_mean: bool) -> bool:
    """Return whether a cell with `values_by_mark` is the rounded sum or mean of `series`."""
    for mark, value in values_by_mark.items():
        try:
            values = pd.Series(ColumnParser(TableOptions(decimal=mark)).parse_numbers(series))
        except InputError:
            continue
        aggregates = [values.sum(), values.mean()] if allow_mean else [values.sum()]
        if values.nunique() > 1 and any(math.isclose(value, other, rel_tol=1e-3) for other in aggregates):
            return True
    return False
