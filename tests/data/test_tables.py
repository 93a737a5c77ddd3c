"""Workbooks and Parquet files: nothing in them is dropped or changed in silence."""

import datetime
import decimal
import json
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cmfjax.data import Columns, read_examples
from cmfjax.data.reader import read
from cmfjax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def book_of(*rows):
    book = openpyxl.Workbook()
    for row in (("prompt", "response"), *rows):
        book.active.append(row)
    return book


@pytest.fixture
def saved(tmp_path):
    def save(table, **options):
        if isinstance(table, pa.Table):
            pq.write_table(table, tmp_path / "a.parquet", **options)
            return tmp_path / "a.parquet"
        table.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


@pytest.mark.parametrize("name", ["prompt", "text", "query"])
def test_a_context_joins_its_prompt(tmp_path, name):
    (tmp_path / "a.csv").write_text(f"{name},context,response\nWhy?,It rained.,a\n")
    assert read_examples(tmp_path / "a.csv")[0].prompt == "Why?\n\nIt rained."


@pytest.mark.parametrize(
    ("row", "cause"),
    [(("b", "#N/A"), "failed with #N/A"), (("#REF!", "y"), "#REF!"), (("=A2", "=B2"), "no saved")],
)
def test_a_row_with_no_value_is_named_and_left_out(saved, row, cause):
    path = saved(book_of(("a", "x"), row, ("c", "z")))
    with pytest.warns(UserWarning, match=f"line 3: left out, as a formula .*{cause}"):
        assert [row.prompt for row in read_examples(path)] == ["a", "c"]


def test_a_formula_saved_as_zero_until_it_is_opened_has_no_value(saved, tmp_path):
    source = zipfile.ZipFile(saved(book_of(("a", 0), ("b", "=1+1"))))
    with source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as copy:
        for name in source.namelist():
            text = source.read(name).replace(b"<v />", b"<v>0</v>").replace(b"<v/>", b"<v>0</v>")
            copy.writestr(name, text.replace(b"<v></v>", b"<v>0</v>"))
    with pytest.warns(UserWarning, match="line 3: .*no saved value"):
        assert [row.response for row in read_examples(tmp_path / "b.xlsx")] == ["0"]


def test_an_error_or_a_giant_cell_in_csv_costs_only_its_row(tmp_path):
    (tmp_path / "a.csv").write_text(f"text,label\na,#N/A\n{'b' * 200_000},y\nc,z\n")
    with pytest.warns(UserWarning) as warned:
        assert [row.line for row in read_examples(tmp_path / "a.csv")] == [4]
    assert [str(w.message).split("csv ")[1][:16] for w in warned] == [
        f"line {n}: left out" for n in (2, 3)
    ]
    with pytest.warns(UserWarning, match="line 3"):
        rows = read(tmp_path / "a.csv", Columns(), answered=False, keep_blank=True).rows
    assert [row.prompt for row in rows] == ["a", "", "c"]


def test_a_label_that_is_merged_over_rows_belongs_to_each(saved):
    book = book_of(("a", "x"), ("b",), ("c",), ("d", "y"))
    book.active.merge_cells("B2:B4")
    assert [row.response for row in read_examples(saved(book))] == [*"xxxy"]


def test_what_is_hidden_is_named_and_a_visible_sheet_comes_first(saved):
    book = book_of(("old", "x"))
    book.active.sheet_state, book.active = "hidden", book.create_sheet("new")
    for row in (("prompt", "response"), "ax", "by"):
        book.active.append([*row])
    book.active.row_dimensions[3].hidden = book.active.column_dimensions["B"].hidden = True
    with (
        pytest.warns(UserWarning, match="only the sheet 'new'"),
        pytest.warns(UserWarning, match="hidden is read too: line 3; column 'response'"),
    ):
        assert [row.prompt for row in read_examples(saved(book))] == ["a", "b"]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-1234.5, "#,##0\\ €", "-1,235 €"),
        (2.675, "0.00", "2.68"),
        (7, "000", "007"),
        (12345, "000\\-0000", "001-2345"),
        (datetime.date(2025, 3, 4), "dd/mm/yyyy", "04/03/2025"),
        (datetime.date(2025, 3, 4), "d\\.m\\.yy;@", "4.3.25"),
        (0.125, "0%", "13%"),
    ],
)
def test_a_number_is_read_as_excel_shows_it(saved, value, number_format, text):
    book = book_of(("a", value))
    book.active["B2"].number_format = number_format
    assert read_examples(saved(book))[0].response == text


@pytest.mark.parametrize("value", [None, "x"])
def test_cells_in_the_last_column_cost_no_memory_or_are_refused(saved, monkeypatch, value):
    monkeypatch.setattr("cmfjax.data.records.MAX_BYTES", 1 << 24)
    book = book_of(("a", "b"))
    for line in range(3, 2000):
        book.active.cell(line, 16_384, value).number_format = "0.00"
    path = saved(book)
    tracemalloc.start()
    try:
        if value:
            with pytest.raises(InputError, match="unpacks to over"):
                read_examples(path)
        else:
            assert len(read_examples(path)) == 1
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["dictionary", "list", "delta"])
def test_values_that_parquet_stores_once_count_each_time(saved, monkeypatch, form):
    monkeypatch.setattr("cmfjax.data.records.MAX_BYTES", 1 << 20)
    texts = ["word " * 2000] * 500
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    path = saved(
        pa.table({"prompt": [texts] if form == "list" else texts}),
        **delta if form == "delta" else {},
    )
    with pytest.raises(InputError, match="unpacks to over"):
        read_examples(path)


def test_parquets_types_are_read_as_their_writer_saw_them(saved):
    fields = {
        "share": (pa.float32(), 0.1, 0.1),
        "note": (pa.string(), None, None),
        "day": (pa.timestamp("us"), datetime.datetime(2024, 1, 5), "2024-01-05"),
        "at": (pa.timestamp("ns"), 1_704_412_800_123_456_789, "2024-01-05 00:00:00.123456789"),
        "price": (pa.decimal128(5, 2), decimal.Decimal("1.50"), 1.5),
        "sizes": (pa.map_(pa.string(), pa.list_(pa.int8())), [("a", [1, 2])], {"a": [1, 2]}),
        "none": (pa.map_(pa.string(), pa.int8()), [], {}),
    }
    kind = pa.struct({name: field[0] for name, field in fields.items()})
    stored, wanted = ({name: field[n] for name, field in fields.items()} for n in (1, 2))
    [row] = read_examples(saved(pa.table({"prompt": ["a"], "response": pa.array([stored], kind)})))
    assert json.loads(row.response) == wanted
