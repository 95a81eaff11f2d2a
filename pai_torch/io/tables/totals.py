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
    start, has_notes = len(frame), False
    for position in range(len(frame) - 1, max(0, len(frame) - 1 - MAX_FOOTER_ROWS), -1):
        texts = [format_cell(cell).strip() for cell in frame.iloc[position]]
        filled = {column: text for column, text in enumerate(texts) if text.lower() not in MISSING_MARKERS}
        numbers = {column: number for column, text in filled.items() if (number := match_number(text))}
        labels = [normalize_name(text) for column, text in filled.items() if column not in numbers]
        if not numbers:
            has_notes = True
            continue
        has_total_label = bool(labels and _TOTAL.fullmatch(labels[0]))
        is_summary = has_total_label or bool(labels and _SUMMARY.fullmatch(labels[0]))
        if not is_summary and (labels or texts[0]):
            break
        matches = (
            _is_aggregate(frame.iloc[:position, column], number.values, allow_mean=is_summary and not has_total_label)
            for column, number in numbers.items()
        )
        if has_total_label:
            is_plain_total = len(labels) == 1 and min(filled) not in numbers and not has_notes
            start = position if is_plain_total or any(matches) else start
        elif len(labels) <= 1 and all(matches):
            start = position
    return start


def _is_aggregate(series: pd.Series, values_by_mark: dict[str, float], *, allow_mean: bool) -> bool:
    """Return whether a cell with `values_by_mark` is the rounded sum or mean of `series`."""
    for mark, value in values_by_mark.items():
        try:
            values = pd.Series(ColumnParser(TableOptions(decimal=mark)).parse_numbers(series))
        except InputError:
            continue
        aggregates = [values.sum(), values.mean()] if allow_mean and values.nunique() > 1 else [values.sum()]
        if value and values.count() > 1 and any(math.isclose(value, other, rel_tol=1e-3) for other in aggregates):
            return True
    return False
