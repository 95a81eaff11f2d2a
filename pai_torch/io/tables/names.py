"""Normalize and match the names of columns and categories."""

import re
import unicodedata
from collections.abc import Iterable

from pai_torch.core.errors import InputError

_INVISIBLE = re.compile("[\x00\xad\u200b\ufeff]")
_MAX_LISTED_NAMES = 40


def normalize_name(name: str) -> str:
    """Return `name` in NFKC form, case-folded, with whitespace collapsed and no invisible characters."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", name)).casefold().split())


def format_names(names: Iterable[str]) -> str:
    """Return a quoted, truncated list of `names` for an error message."""
    quoted = [repr(str(name)[:60]) for name in names]
    num_omitted = len(quoted) - _MAX_LISTED_NAMES
    return ", ".join(quoted[:_MAX_LISTED_NAMES]) + (f" and {num_omitted:,} more" if num_omitted > 0 else "")


def find_column(columns: Iterable[str], name: str) -> str:
    """Return the column equal to `name`, or else the only one that differs in case, spaces or Unicode form."""
    columns = list(columns)
    if name in columns:
        return name
    key = normalize_name(str(name))
    matches = [column for column in columns if normalize_name(str(column)) == key]
    if not matches:
        raise InputError(f"There is no column {name!r}. The columns are {format_names(columns)}.")
    if len(matches) > 1:
        raise InputError(f"The name {name!r} matches the columns {format_names(matches)}; give the exact name.")
    return matches[0]
