import datetime

import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pai_torch.core.errors import InputError
from pai_torch.io.tables import ColumnParser, check_output_suffix, open_table, write_table, writing

SUFFIXES = [".csv", ".tsv", ".xlsx", ".parquet"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip(tmp_path, suffix):
    frame = pd.DataFrame(
        {
            "id": ["007", 'a,"b"\nc', "NA"],
            "y": [0.1, None, -2e-30],
            "date": pd.to_datetime(["1970-01-02 12:00Z", None, "1970-01-03 00:00Z"]),
            "group": pd.Categorical(["a", None, "b"]),
            "sold": [True, False, True],
        }
    )
    write_table(tmp_path / f"out{suffix}", [frame[:1], frame[1:]])
    result, parser = open_table(tmp_path / f"out{suffix}").read_all(), ColumnParser()
    assert result["id"].tolist() == frame["id"].tolist()
    assert parser.parse_numbers(result["y"])[::2].tolist() == [0.1, -2e-30]
    assert parser.parse_dates(result["date"])[::2].tolist() == [1.5, 2]
    assert parser.parse_levels(result["group"]).tolist() == ["a", "", "b"]
    assert parser.parse_levels(result["sold"]).tolist() == ["true", "false", "true"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_chunk_writes_the_header(tmp_path, suffix):
    write_table(tmp_path / f"out{suffix}", [pd.DataFrame({"a": [], "b": pd.array([], "str")})])
    assert open_table(tmp_path / f"out{suffix}").read_all().to_dict("list") == {"a": [], "b": []}


@given(st.lists(st.text('a1 ,;"\n\r\té#`', max_size=6), max_size=5), st.sampled_from(",;\t|"))
def test_text_cells_round_trip(tmp_path_factory, cells, separator):
    path = tmp_path_factory.mktemp("table") / "out.csv"
    write_table(path, [pd.DataFrame({"x": range(len(cells)), "text": cells})], separator=separator)
    assert open_table(path).read_all()["text"].tolist() == cells


def test_decimal_comma_applies_to_floats_only(tmp_path):
    frame = pd.DataFrame({"text": ["1.5", "a;b"], "y": [1.5, None], "mixed": [2.5, "v1.0"]})
    write_table(tmp_path / "out.csv", [frame], separator=";", decimal=",")
    assert (tmp_path / "out.csv").read_text() == 'text;y;mixed\n1.5;1,5;2,5\n"a;b";;v1.0\n'


def test_workbook_text_is_never_a_formula(tmp_path):
    write_table(tmp_path / "out.xlsx", [pd.DataFrame({"=A1": ["=1+1", "#N/A", "a\x00b", 2**60]})])
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["=A1", "=1+1", "#N/A", "a\ufffdb", str(2**60)]
    assert {cell.data_type for cell in cells} == {"s"}


def test_parquet_types_cover_every_chunk(tmp_path):
    rows = [[None, 1, 1, datetime.datetime(2024, 1, 1)], ["a", 2.5, "b", 5], ["c", None, 2, "x"]]
    chunks = [pd.DataFrame(part, columns=list("abcd"), dtype=object) for part in (rows[:1], rows[1:])]
    write_table(tmp_path / "out.parquet", chunks)
    result = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert result.pop("d")[1:] == ["5", "x"]
    assert result == {"a": [None, "a", "c"], "b": [1, 2.5, None], "c": ["1", "b", "2"]}


def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_EXCEL_ROWS", 3)
    path = tmp_path / "out.xlsx"
    path.write_text("old")
    with pytest.raises(InputError, match="limited to 3 rows"):
        write_table(path, [pd.DataFrame({"x": [1, 2]})] * 2)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_invalid_outputs_are_refused(tmp_path):
    with pytest.raises(InputError, match="suffix"):
        check_output_suffix("out.xls")
    with pytest.raises(InputError, match="repeats the columns 'a'"):
        write_table(tmp_path / "out.csv", [pd.DataFrame([[1, 2]], columns=["a", "a"])])
    (tmp_path / "directory.csv").mkdir()
    with pytest.raises(InputError, match="Cannot write"):
        write_table(tmp_path / "directory.csv", [pd.DataFrame({"a": [1]})])
