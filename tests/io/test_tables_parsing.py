import contextlib
import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pai_torch.core.errors import InputError
from pai_torch.io.tables import ColumnParser, TableOptions

NAN = float("nan")
LEAP_DAY = 19782


def build_series(cells, dtype=None):
    return pd.Series(cells, index=range(2, len(cells) + 2), name="x", dtype=dtype)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1", "2.5", "NA", ""], "number"),
        (["1,234", "0"], "number"),
        (["1", "2", "about 3"], "number"),
        (["5 kg", "300 g"], "number"),
        (["007", "120"], "text"),
        (["1st", "2nd", "12A", "3C"], "text"),
        (["1.2.10", "1.3.11"], "text"),
        (["a", "b", "1"], "text"),
        ([True, False], "text"),
        ([True, None], "text"),
        (["01/02/2024", "2024-01-01", "soon"], "date"),
        ([datetime.date(2024, 1, 1), None], "date"),
        (["", "n/a"], "empty"),
        ([NAN], "empty"),
        ([], "empty"),
    ],
)
def test_infer_kind(cells, kind):
    assert ColumnParser().infer_kind(build_series(cells)) == kind


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", " 2 ", "1e-3", "+.5"], [1.234, 2, 0.001, 0.5]),
        (["", "NA", "n/a", "NaN", "null", "#DIV/0!", None, "1"], [NAN] * 7 + [1]),
        (["1,234", "12,5"], [1.234, 12.5]),
        (["1,234", "1,234.5", "12,34,567", "1'000"], [1234, 1234.5, 1234567, 1000]),
        (["1.234", "1.234,5", "1\u202f234,5", "1,5E+3"], [1234, 1234.5, 1234.5, 1500]),
        (["0,125"], [0.125]),
        (["$5", "-$1,000.50", "($2)", "7"], [5, -1000.5, -2, 7]),
        (["1.1%", "7 %", "0"], [0.011, 0.07, 0]),
        (["5 m²", "\u22123m²", "１２"], [5, -3, 12]),
        ([1.234, "2,5", Decimal("0.1"), None, 3], [1.234, 2.5, 0.1, NAN, 3]),
        ([], []),
    ],
)
def test_parse_numbers(cells, expected):
    assert_array_equal(ColumnParser().parse_numbers(build_series(cells)), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5", "1,234"], "--decimal"),
        (["1.5", "2,5"], "decimal point"),
        (["1", "inf"], "finite"),
        (["1", "1e999"], "finite"),
        ([1, np.inf], "finite"),
        (["1", "about 2"], "finite"),
        (["1", "10²"], "finite"),
        (["1", "1,23,4"], "finite"),
        (["1", "(-2)"], "finite"),
        (["$1", "€2"], "one unit"),
        (["5%", "0.07"], "percentages"),
    ],
)
def test_invalid_numbers_name_the_cell(cells, message):
    with pytest.raises(InputError, match=f"Row 3, column 'x': .*{message}"):
        ColumnParser().parse_numbers(build_series(cells))


def test_semicolon_file_needs_a_decimal_mark():
    series = build_series(["1.234"])
    with pytest.raises(InputError, match="--decimal"):
        ColumnParser(separator=";").parse_numbers(series)
    assert ColumnParser(TableOptions(decimal=","), ";").parse_numbers(series) == [1234]
    assert ColumnParser(TableOptions(decimal="."), ";").parse_numbers(series) == [1.234]


def test_formats_persist_between_chunks():
    parser = ColumnParser(separator=";")
    parser.parse_numbers(build_series(["2,5"]))
    assert_array_equal(parser.parse_numbers(build_series(["1.234", "1,234"])), [1234, 1.234])
    assert parser.decimal == ","
    with pytest.raises(InputError, match="decimal comma"):
        parser.parse_numbers(build_series(["2.5"]))
    parser.parse_dates(build_series(["29/02/2024"]))
    assert parser.parse_dates(build_series(["01/03/2024"])) == [LEAP_DAY + 1]
    with pytest.raises(InputError, match="read as dmy"):
        parser.parse_dates(build_series(["03/15/2024"]))


@pytest.mark.parametrize("dtype", ["float32", "Float64", "Int8", "boolean", "category", object, "int64[pyarrow]"])
def test_typed_series(dtype):
    series, parser = build_series([1, None, 0], dtype), ColumnParser()
    assert_array_equal(parser.parse_numbers(series), [1, NAN, 0])
    is_boolean = dtype == "boolean"
    assert parser.infer_kind(series) == ("text" if is_boolean else "number")
    assert parser.parse_levels(series).tolist() == (["true", "", "false"] if is_boolean else ["1", "", "0"])


@pytest.mark.parametrize(
    ("cell", "fraction"),
    [
        *[(text, 0) for text in ("2024-02-29", "2024/2/29", "29.02.2024", "2/29/24", "29-Feb-24", "2024年2月29日")],
        ("Thursday, February 29th, 2024", 0),
        ("2024-02-29 06:00", 0.25),
        ("2024-02-29T06:00:00.000000000Z", 0.25),
        ("2024-02-29T02:30:00-03:30", 0.25),
        ("29 Feb 2024 02:30 -0330", 0.25),
        ("2/29/2024 12:00 AM", 0),
        ("2/29/2024 6:00:00 PM", 0.75),
        (datetime.date(2024, 2, 29), 0),
        (pd.Timestamp("2024-02-29 07:00", tz="Europe/Zurich"), 0.25),
    ],
)
@pytest.mark.parametrize("dtype", [None, object, "category"])
def test_parse_dates(cell, fraction, dtype):
    assert_array_equal(ColumnParser().parse_dates(build_series([cell, None], dtype)), [LEAP_DAY + fraction, NAN])


def test_arrow_dates():
    series = build_series([datetime.date(2024, 2, 29), None], pd.ArrowDtype(pa.date32()))
    assert_array_equal(ColumnParser().parse_dates(series), [LEAP_DAY, NAN])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("01/02/2024", "--date-order"),
        ("24/02/28", "--date-order"),
        ("45351", "serial"),
        (45351, "serial"),
        ("2023-02-29", "not a valid date"),
        ("today", "not a date"),
    ],
)
def test_invalid_dates_name_the_cell(cell, message):
    with pytest.raises(InputError, match=f"Row 3, column 'x': .*{message}"):
        ColumnParser().parse_dates(build_series(["2024-01-01", cell]))


def test_levels_agree_across_spellings():
    cells = [" New  York", "ＮＥＷ york.", 1, 1.0, "1.0", True, "TRUE", "NA", "None", None, " ", "007", "e\u0301"]
    levels = ColumnParser().parse_levels(build_series(cells))
    assert levels.tolist() == ["new york"] * 2 + ["1"] * 3 + ["true"] * 2 + ["na", "none", "", "", "007", "\xe9"]
    assert levels.index[0] == 2


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False)), st.sampled_from(".,"), st.sampled_from(["", ","]))
def test_numbers_are_correctly_rounded(values, decimal, grouping):
    marks = str.maketrans(".,", ",." if decimal == "," else ".,")
    series = build_series([format(value, grouping).translate(marks) for value in values])
    assert ColumnParser(TableOptions(decimal=decimal)).parse_numbers(series).tolist() == values


@given(
    st.lists(st.dates(datetime.date(1000, 1, 1))),
    st.sampled_from([("%d/%m/%Y", "dmy"), ("%m-%d-%Y", "mdy"), ("%Y-%m-%d", None), ("%d %B %Y", None)]),
)
def test_dates_round_trip(dates, date_format):
    pattern, order = date_format
    days = ColumnParser(TableOptions(date_order=order)).parse_dates(
        build_series([f"{date:{pattern}}" for date in dates])
    )
    assert days.tolist() == [(date - datetime.date(1970, 1, 1)).days for date in dates]


@given(st.lists(st.text("0123456789.,-+e%$ /:()'", max_size=10), min_size=1, max_size=3))
def test_arbitrary_text_raises_only_input_errors(cells):
    parser = ColumnParser()
    for parse in (parser.infer_kind, parser.parse_numbers, parser.parse_dates, parser.parse_levels):
        with contextlib.suppress(InputError):
            parse(build_series(cells))
