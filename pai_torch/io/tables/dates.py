"""Parse dates and times to days since 1970-01-01 UTC."""

import datetime
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from pai_torch.io.tables.cells import build_cell_error, convert_to_ascii
from pai_torch.io.tables.numbers import match_number

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_MONTH = f"(?P<month>{'|'.join(_MONTHS)})[.]?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_TIME = (
    r"(?:[t ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<period>[ap]m)? ?(?:z|utc|gmt)?(?P<offset>[-+]\d\d(?::?\d\d)?)?)?"
)
_PATTERNS = [
    re.compile(rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{date}{_TIME}", re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?",
        r"(?P<year>(?:1[89]|2[01])\d\d)[-/](?P<month>0[1-9]|1[0-2])",
        r"(?P<first>\d\d?)[-/](?P<middle>\d\d?)[-/](?P<year>\d{4}|\d\d)",
        r"(?P<first>\d\d?)\. ?(?P<middle>\d\d?)\. ?(?P<year>\d{4}|(?<=\d\d\.\d\d\.)\d\d)",
        rf"{_DAY}[- /]?{_MONTH}[- /,]*(?P<year>\d{{4}}|\d\d)",
        rf"{_MONTH}[- ](?:{_DAY}[-, ]+)?(?P<year>\d{{4}})",
    )
]
_EPOCH = datetime.datetime(1970, 1, 1)

type DateFields = dict[str, str]


def match_date(text: str) -> DateFields | None:
    """Return the fields of `text` if it has the form of a date, and None otherwise."""
    text = convert_to_ascii(text).lower()
    for pattern in _PATTERNS:
        if match := pattern.fullmatch(text):
            return {name: value for name, value in match.groupdict().items() if value}
    return None


def convert_timestamps(timestamps: pa.Array) -> NDArray[np.float64]:
    """Return the days since 1970-01-01 UTC of Arrow timestamps, with NaN for null."""
    microseconds = timestamps.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray((microseconds - np.datetime64(0, "us")) / np.timedelta64(1, "D"), dtype=np.float64)


@dataclass
class DateFormat:
    """The order of day and month in one column, fixed by the first cell that determines it."""

    order: str | None = None

    def parse_texts(self, series: pd.Series, texts: pa.Array) -> NDArray[np.float64]:
        """Parse `texts`, the cells of `series` with null where missing."""
        for timestamp_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            try:
                texts[:100].cast(timestamp_type)
                return convert_timestamps(texts.cast(timestamp_type))
            except pa.ArrowInvalid:
                continue
        encoded = texts.dictionary_encode()
        distinct_texts = encoded.dictionary.to_pylist()
        dates = [match_date(text) for text in distinct_texts]
        self.order = self.order or next(filter(None, map(_infer_order, filter(None, dates))), None)
        timestamps = []
        for code, (text, fields) in enumerate(zip(distinct_texts, dates, strict=True)):
            try:
                timestamps.append(self._build_timestamp(text, fields))
            except ValueError as error:
                raise build_cell_error(series, encoded.indices.index(code).as_py(), str(error)) from None
        return convert_timestamps(pa.array(timestamps, pa.timestamp("us")).take(encoded.indices))

    def _build_timestamp(self, text: str, fields: DateFields | None) -> int:
        """Return microseconds since the epoch. The message of a ValueError states the problem and the fix."""
        if fields is None and match_number(text):
            raise ValueError("is a number, perhaps a spreadsheet serial number; format the column as dates")
        if fields is None:
            raise ValueError("is not a date; write it as 2024-01-31 or 2024-01-31 14:30, or leave it empty")
        day, month, hint = fields.get("day", "1"), fields.get("month", ""), ""
        if "first" in fields:
            day, month = fields["first"], fields["middle"]
            if self.order is None and (int(day) != int(month) or len(fields["year"]) == 2):
                raise ValueError("has an ambiguous field order; pass --date-order dmy or --date-order mdy")
            day, month = (month, day) if self.order == "mdy" else (day, month)
            hint = f" or check --date-order (the column is read as {self.order or 'dmy'})"
        year, hour, minute, second = (int(fields.get(name, 0)) for name in ("year", "hour", "minute", "second"))
        if len(fields["year"]) == 2:
            year += 1900 if year >= 69 else 2000
        if "period" in fields and hour <= 12:
            hour = hour % 12 + 12 * (fields["period"] == "pm")
        microsecond = int(fields.get("fraction", "").ljust(6, "0")[:6])
        try:
            time = datetime.datetime(
                year, _MONTHS.get(month) or int(month), int(day), hour, minute, second, microsecond
            )
        except ValueError:
            raise ValueError(f"is not a valid date; correct the cell{hint}") from None
        offset = fields.get("offset", "+00").replace(":", "")
        utc_offset = datetime.timedelta(hours=int(offset[:3]), minutes=int(offset[0] + (offset[3:] or "0")))
        return (time - _EPOCH - utc_offset) // datetime.timedelta(microseconds=1)


def _infer_order(fields: DateFields) -> str | None:
    first, middle = int(fields.get("first", 0)), int(fields.get("middle", 0))
    if first <= 12 < middle:
        return "mdy"
    # With a two-digit year, 24/02/28 could also start with the year.
    return "dmy" if middle <= 12 < first and len(fields["year"]) == 4 else None
