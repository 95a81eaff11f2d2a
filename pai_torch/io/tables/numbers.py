"""Parse numbers with decimal commas, thousands separators, currency signs and units."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pai_torch.io.tables.cells import build_cell_error, convert_to_ascii

_CURRENCY = r"(?:US|[ACR])?\$|[€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|kr\.?|zł"
_BASE_UNIT = (
    r"(?:[nµμumcdhkMG]?(?:m|g|s|l|L|Hz|Pa|Wh|Ah|mol|bar|cal|Ω)|[nµμumkMG][AVWJNM]|[kKMGT]i?B|°[CF]?|[%‰℃℉㎡]|min|sec|hr?s?"
    r"|days?|weeks?|months?|years?|yrs?|ft|in|mi|lbs?|oz|t|ha|sq ?ft|sqm|mph|mpg|rpm|bpm|ppm|ppb|psi|hp|dB|mmHg|pcs)"
)
# A capital letter is a unit only after a space, because 12A and 3C are codes.
UNIT = re.compile(rf"(?:{_CURRENCY}|{_BASE_UNIT}|(?<!\d)[ACFJKMNVW])[23²³]?(?:/\w+)*")
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<prefix>{_CURRENCY})? ?(?P<inner_sign>-?)(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?\.?)"
    rf"(?:[eE](?P<exponent>[-+]?[0-9]{{1,4}}))? ?(?P<suffix>{UNIT.pattern})?"
)
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?"),
}
_AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_MARK_NAMES = {".": "decimal point", ",": "decimal comma"}


class Number(NamedTuple):
    """The value of a cell under each decimal mark that fits it, and its unit or ""."""

    values: dict[str, float]
    unit: str


def match_number(text: str) -> Number | None:
    """Return the interpretations of `text` as a number, or None if it has none. 5% is 0.05, and (5) is -5."""
    text = convert_to_ascii(text)
    match = _NUMBER.fullmatch(f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text)
    if not match or (match["sign"] and match["inner_sign"]):
        return None
    unit = (match["prefix"] or "") + (match["suffix"] or "")
    sign = match["sign"] + match["inner_sign"]
    exponent = int(match["exponent"] or 0) - 2 * (unit == "%")
    values = {
        mark: float(f"{sign}{re.sub(f'[^0-9{mark}]', '', match['digits']).replace(',', '.')}e{exponent}")
        for mark, pattern in _DIGITS.items()
        if pattern.fullmatch(match["digits"])
    }
    return Number(values, unit) if values else None


def cast_numbers(texts: pa.Array) -> NDArray[np.float64] | None:
    """Return the values of `texts` if all are plain numbers with a decimal point, and None otherwise."""
    try:
        # A failing cast is slow, so a short prefix is tried first.
        texts[:100].cast(pa.float64())
        return np.array(texts.cast(pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None


@dataclass
class NumberFormat:
    """The decimal mark and the unit of one column, fixed by the first cells that determine them."""

    mark: str | None = None
    unit: str = ""
    has_bare_numbers: bool = False

    def parse_texts(self, series: pd.Series, texts: pa.Array, default_mark: str | None) -> NDArray[np.float64]:
        """Parse `texts`, the cells of `series` with null where missing. `default_mark` resolves 1.234."""
        values = self._parse_plain(texts, default_mark)
        if values is not None:
            return values
        encoded = texts.dictionary_encode()
        codes = encoded.indices.fill_null(-1).to_numpy()
        numbers = []
        for code, text in enumerate(encoded.dictionary.to_pylist()):
            number = match_number(text)
            if number is None:
                problem = "is not a finite number; correct the cell or leave it empty"
                raise build_cell_error(series, int(np.argmax(codes == code)), problem)
            if problem := self._update_format(number):
                raise build_cell_error(series, int(np.argmax(codes == code)), problem)
            numbers.append(number)
        if self.mark is None:
            for code, number in enumerate(numbers):
                if number.values["."] == number.values[","]:
                    continue
                # Only 1.234, whose value is smaller with a decimal point, has a default; 1,234 has none.
                if default_mark is None or abs(number.values["."]) > abs(number.values[","]):
                    problem = "has either a decimal mark or a thousands separator; pass --decimal '.' or ','"
                    raise build_cell_error(series, int(np.argmax(codes == code)), problem)
                self.mark = default_mark
        return np.array([*(number.values[self.mark or "."] for number in numbers), np.nan]).take(np.asarray(codes))

    def _parse_plain(self, texts: pa.Array, default_mark: str | None) -> NDArray[np.float64] | None:
        """Parse at C speed if no cell has a unit or a thousands separator. Return None otherwise."""
        if self.unit == "%":
            return None
        values = cast_numbers(texts) if self.mark != "," else None
        mark = "."
        if values is None and self.mark != "." and not pc.match_substring(texts, ".").true_count:
            values, mark = cast_numbers(pc.replace_substring(texts, ",", ".")), ","
        if values is None:
            return None
        if self.mark is None and (marked := texts.filter(pc.match_substring(texts, mark))):
            if mark != default_mark and not pc.match_substring_regex(marked, _AMBIGUOUS).false_count:
                return None
            self.mark = mark
        self.has_bare_numbers |= texts.null_count < len(texts)
        return values

    def _update_format(self, number: Number) -> str:
        """Record the mark and the unit of `number`. Return its conflict with earlier cells, or ""."""
        if self.mark is None and len(number.values) == 1:
            (self.mark,) = number.values
        if self.mark is not None and self.mark not in number.values:
            return f"does not fit the column's {_MARK_NAMES[self.mark]}; correct the cell or check --decimal"
        self.unit = self.unit or number.unit
        self.has_bare_numbers |= not number.unit and any(number.values.values())
        if number.unit not in ("", self.unit):
            return f"has another unit than the earlier cells ({self.unit}); convert the column to one unit"
        if self.unit == "%" and self.has_bare_numbers:
            return "is in a column that mixes percentages and plain numbers; write % in every cell or in none"
        return ""
