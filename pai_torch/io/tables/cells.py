"""Convert cells of any type to text, and recognize missing values."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pai_torch.core.errors import InputError

MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "\\n", "-", "--", "–", "—", ".", "?"]
) | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"}
# NFKC is unsuitable for numbers, because it turns 10² into 102.
_ASCII_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\xa0\u2009\u202f\u3000−–’", "    --'", "\x00\u200b\u200e\u200f\ufeff"
)


def format_cell(cell: Any) -> str:
    """Return the text of `cell`: "" for a null, ISO 8601 for a date, and a whole float without ".0"."""
    if isinstance(cell, str):
        return cell
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float | np.floating):
        return str(cell).removesuffix(".0")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime.datetime) else str(cell)


def format_column(series: pd.Series) -> pa.Array:
    """Return the text of each cell of `series`, as `format_cell` does."""
    if isinstance(series.dtype, pd.StringDtype) or series.dtype.kind in "iu":
        texts = pa.array(series).cast(pa.large_string()).fill_null("")
        return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    cells = series.to_numpy() if series.dtype.kind == "f" else series.tolist()
    return pa.array([format_cell(cell) for cell in cells], pa.large_string())


def mask_missing(texts: pa.Array) -> pa.Array:
    """Return `texts` stripped, with null for each missing-value marker."""
    texts = pc.utf8_trim_whitespace(texts)
    is_missing = pc.is_in(pc.ascii_lower(texts), pa.array(MISSING_MARKERS, texts.type))
    return pc.if_else(is_missing, None, texts) if is_missing.true_count else texts


def convert_to_ascii(text: str) -> str:
    """Replace the full-width characters, typographic spaces and minus signs of `text` with their ASCII forms."""
    return text.translate(_ASCII_FORMS).strip()


def build_cell_error(series: pd.Series, position: int, problem: str) -> InputError:
    """Return an error that names the row, the column and the value at `position`, followed by `problem`."""
    value = format_cell(series.iloc[position])[:60]
    return InputError(f"Row {series.index[position]}, column {series.name!r}: {value!r} {problem}.")
