import datetime
import subprocess
import sys
import zipfile

import openpyxl
import pandas as pd
import pytest

from pai_torch.core.errors import InputError
from pai_torch.io.tables import TableOptions, delimited, find_column, open_table
from pai_torch.io.tables import table as table_module

CLEAN = "id,city,price\n007,NA,1.5\n008,Bern,2\n009,Basel,4\n"
ROWS = [["007", "NA", "1.5"], ["008", "Bern", "2"], ["009", "Basel", "4"]]


@pytest.fixture
def open_text(tmp_path):
    def open_file(text, expected_columns=(), **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text.encode(options.get("encoding", "utf-8")))
        return open_table(path, TableOptions(**options), expected_columns=expected_columns)

    return open_file


@pytest.fixture
def save_workbook(tmp_path):
    def save(**sheets):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "data.xlsx")
        return tmp_path / "data.xlsx"

    return save


@pytest.mark.parametrize("expected_columns", [(), ["Price"]])
@pytest.mark.parametrize(
    ("text", "row_numbers"),
    [
        (CLEAN, [2, 3, 4]),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3, 4]),
        (CLEAN.replace("\n", "\r").rstrip(), [2, 3, 4]),
        *[(CLEAN.replace(",", separator), [2, 3, 4]) for separator in ";\t|"],
        ("sep=;\n" + CLEAN.replace(",", ";"), [3, 4, 5]),
        (f"```csv\n{CLEAN}```\n", [3, 4, 5]),
        ("Price,,\n,,\n" + CLEAN, [4, 5, 6]),
        ('The 5" report\nSource,Lab\nDate,2024-01-01\n\n' + CLEAN, [6, 7, 8]),
        ("# made by a, b, c\n" + CLEAN, [3, 4, 5]),
        ("Details,,Values\n" + CLEAN, [3, 4, 5]),
        (CLEAN.replace("price\n", "price\n,-,EUR\n"), [3, 4, 5]),
        (CLEAN.replace("price\n", "price\n,,[mg/dl]\n"), [3, 4, 5]),
        (CLEAN.replace("\n", ",\n"), [2, 3, 4]),
        (CLEAN.replace("5\n", "5,,\n"), [2, 3, 4]),
        (CLEAN.replace("5\n", "5\n\n  \n,,\n") + ",,\n", [2, 6, 7]),
        (CLEAN.replace("5\n", "5\n\n"), [2, 4, 5]),
        (CLEAN.replace("Bern", ' "Bern"'), [2, 3, 4]),
        (CLEAN + "Total,,7.5\n", [2, 3, 4]),
        (CLEAN + ",Grand total:,7.5\nAverage,,2.5\nSource: a survey,,\n", [2, 3, 4]),
        (CLEAN + "Total,3 cities,7.5\n", [2, 3, 4]),
        (CLEAN + "Sum,,7.5\n", [2, 3, 4]),
        (CLEAN + ",,7.5\n", [2, 3, 4]),
    ],
)
def test_saved_forms_give_the_same_rows(open_text, text, row_numbers, expected_columns):
    frame = open_text(text, expected_columns).read_all()
    assert list(frame.columns) == ["id", "city", "price"]
    assert frame.to_numpy().tolist() == ROWS
    assert list(frame.index) == row_numbers


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("x\n1\n2\n", ["x"], [["1"], ["2"]]),
        ("x\n1,5\n2,25\n", ["x"], [["1,5"], ["2,25"]]),
        ("name\na|b\nc\nd\n", ["name"], [["a|b"], ["c"], ["d"]]),
        ("a, cm;b, kg\n1,5;2,5\n", ["a, cm", "b, kg"], [["1,5", "2,5"]]),
        ('a,b\n"x;y;z","say ""hi"""\n', ["a", "b"], [["x;y;z", 'say "hi"']]),
        (",x\n0,5\n1,6\n", ["Unnamed: 0", "x"], [["0", "5"], ["1", "6"]]),
        (",b\nx,y\nz,w\n", ["Unnamed: 0", "b"], [["x", "y"], ["z", "w"]]),
        ("x,y,z\n1,,\n2,,\n", ["x", "y", "z"], [["1", "", ""], ["2", "", ""]]),
        ("a,b\nTotal,1\nShell,2\n", ["a", "b"], [["Total", "1"], ["Shell", "2"]]),
        ("a,b\nx,1\nTotal,1\nShell,2\n", ["a", "b"], [["x", "1"], ["Total", "1"], ["Shell", "2"]]),
        ("a,b\ngood,1\npoor,2\naverage,7\n", ["a", "b"], [["good", "1"], ["poor", "2"], ["average", "7"]]),
        ("a,b\nBern,unknown\nx,1\ny,2\n", ["a", "b"], [["Bern", "unknown"], ["x", "1"], ["y", "2"]]),
        ("a,b\nx,\ny,unknown\nz,2\n", ["a", "b"], [["x", ""], ["y", "unknown"], ["z", "2"]]),
        ("a,b\nx,1\nTotal,5\nShell,\n", ["a", "b"], [["x", "1"], ["Total", "5"], ["Shell", ""]]),
        ("size,b\nm,1\nl,2\n", ["size", "b"], [["m", "1"], ["l", "2"]]),
        ("#,b\nx,y\n1,2\n", ["#", "b"], [["x", "y"], ["1", "2"]]),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n", ["a", "b"], [[" 1 ", " 2 "]]),
        ("a,b\n", ["a", "b"], []),
    ],
)
def test_unusual_tables_keep_their_rows(open_text, text, columns, rows):
    table = open_text(text)
    assert table.columns == columns
    assert table.read_all().to_numpy().tolist() == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("\n,,\n", "empty"),
        ("1,2\n3,4\n", "no header.*--header-row 1"),
        ("a,b\n\nx,y\n1,2\n", "either row 1 or row 3"),
        ("Bern,2\nBasel,4\n", "no header"),
        ("a,a \n1,2\n", "repeats 'a'"),
        (CLEAN + "010,3\n", "line 5 has 2 cells"),
        (CLEAN + "010,Bern,3,5\n", "line 5 has 4 cells"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells"),
        (CLEAN + '010,"Bern,3\n011,Bern,4\n', "line 5 has an unbalanced quote"),
        ("a b\n1.5 2\n", "separated by spaces"),
        ("a,b,\n" + "1,2,\n" * 300 + "1,2,3\n", "row 302 has '3' in column 3"),
        ("a," * 100_001 + "\n", "limit is 100,000"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_text_names_the_cause(open_text, text, message):
    with pytest.raises(InputError, match=message):
        open_text(text).read_all()


def test_options_select_the_header_and_the_encoding(open_text):
    assert open_text("a,b\nc,d\n2020,2021\n1,2\n", header_row=3).columns == ["2020", "2021"]
    assert open_text(CLEAN, ["Bern"]).columns == ["id", "city", "price"]
    assert open_text("Source,Lab\nx,y\n1,2\n", ["y"]).columns == ["x", "y"]
    assert open_text("größe\ty\n1\t2\n", encoding="utf-16").columns == ["größe", "y"]
    with pytest.raises(InputError, match="--encoding"):
        open_table(open_text("größe\n1\n", encoding="cp1252").path)
    with pytest.raises(InputError, match="--header-row is 9"):
        open_text(CLEAN, header_row=9)


@pytest.mark.parametrize("options", [{"encoding": "hex"}, {"header_row": 0}, {"decimal": ";"}, {"date_order": "ymd"}])
def test_invalid_options_are_refused(options):
    with pytest.raises(InputError, match="must be"):
        TableOptions(**options)


@pytest.mark.parametrize(
    ("name", "message"), [("a.xls", "not supported"), ("a.xlsx", "not an .xlsx"), ("a.parquet", "Parquet")]
)
def test_unreadable_files_are_refused(tmp_path, name, message):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(InputError, match=message):
        open_table(tmp_path / name)
    with pytest.raises(InputError, match="No such file"):
        open_table(tmp_path / "missing.csv")


@pytest.mark.parametrize("block_size", [1, 150, 1000])
def test_chunks_do_not_depend_on_block_boundaries(open_text, monkeypatch, block_size):
    monkeypatch.setattr(delimited, "_BLOCK_SIZE", block_size)
    notes = ["two\nlines" if index % 20 == 0 else "a,b" for index in range(50)]
    table = open_text("note,x\n" + "".join(f'"{note}",1\n' for note in notes) + "Total,50\n")
    chunks = list(table.iterate_chunks(20))
    assert [len(chunk) for chunk in chunks] == [20, 20, 10]
    assert pd.concat(chunks)["note"].tolist() == notes
    assert chunks[-1].index[-1] == 54
    assert table.notes == ["Row 55 and any rows below it are skipped as totals."]


def test_only_read_all_limits_the_cell_count(open_text, monkeypatch):
    monkeypatch.setattr(table_module, "MAX_CELLS_IN_MEMORY", 8)
    assert len(next(open_text(CLEAN).iterate_chunks())) == 3
    with pytest.raises(InputError, match="limit of 8 cells"):
        open_text(CLEAN).read_all()


def test_workbook_cells_keep_their_types(save_workbook):
    date = datetime.datetime(2024, 2, 29)
    rows = [["Report"], [], [None, "id", "date", "y"], [None, "007", date, 1.5], [], [None, 8, True]]
    frame = open_table(
        save_workbook(Notes=[["See the next sheet"]], Data=[*rows, [None, "Total", None, 1.5]])
    ).read_all()
    assert frame.to_dict("index") == {4: {"id": "007", "date": date, "y": 1.5}, 6: {"id": 8, "date": True, "y": None}}


def test_sheet_is_selected_by_option_or_expected_column(save_workbook):
    path = save_workbook(First=[["x", "y"], [1, 2], [3, 4]], Second=[["x", "z"], [5, 6], [7, 8]])
    assert open_table(path, expected_columns=["z"]).columns == ["x", "z"]
    assert open_table(path, TableOptions(sheet="second")).columns == ["x", "z"]
    assert open_table(path, TableOptions(sheet="1")).columns == ["x", "y"]
    with pytest.raises(InputError, match="'First', 'Second' each have a table"):
        open_table(path, expected_columns=["x"])
    with pytest.raises(InputError, match="the sheets are 'First', 'Second'"):
        open_table(path, TableOptions(sheet="Third"))


def test_truncated_sheet_is_refused(save_workbook, tmp_path):
    path = save_workbook(Data=[["x", "y"], *[[1, 2]] * 1000])
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "truncated.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name)[: -100 if name.endswith("sheet1.xml") else None])
    with pytest.raises(InputError, match="damaged"):
        open_table(tmp_path / "truncated.xlsx").read_all()


def test_parquet_keeps_large_integers_and_null_rows(tmp_path):
    pd.DataFrame({" id": pd.array([2**60 + 1, None], "Int64")}, index=[5, 3]).to_parquet(tmp_path / "a.parquet")
    frame = open_table(tmp_path / "a.parquet").read_all()
    assert frame.to_dict() == {"id": {1: 2**60 + 1, 2: None}}


def test_find_column_prefers_the_exact_name():
    assert find_column(["Price", "price"], "price") == "price"
    assert find_column(["x", "Caf\xe9"], " cafe\u0301") == "Caf\xe9"
    with pytest.raises(InputError, match="exact name"):
        find_column(["Price", "price"], "PRICE")
    with pytest.raises(InputError, match="The columns are 'a', 'b'"):
        find_column(["a", "b"], "c")


def test_package_does_not_import_torch():
    code = "import sys, pai_torch.io.tables; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
