"""Labelling a user's file, and writing it back."""

import csv
import json
import shutil

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from cmfjax.gates import skill_gate
from cmfjax.model.loading import Loader
from cmfjax.routing import Lanes, label_file
from tests.support import tiny

NORTH, SOUTH, QUESTION = tiny.parcel(502), tiny.parcel(503), "Who wrote Hamlet?"
SHEET = [
    ["Ref", "Text", "Label", "Note"],
    ["007", NORTH, "old", '=HYPERLINK("http://x.invalid")'],
    ["1.50", QUESTION, "", "-5"],
    ["3", "", "", "@déjà; vu\nagain"],
    ["4", SOUTH, "", "+1+1"],
]
LABELS = ["n", None, None, "s"]


@pytest.fixture(autouse=True)
def no_backbone(monkeypatch, labelled):
    monkeypatch.setattr(Loader, "load", lambda *_: pytest.fail("the backbone was loaded"))


@pytest.fixture
def sheet(tmp_path):
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Week 12"], *SHEET[:3], [], *SHEET[3:]])
    return tmp_path / "in.csv"


def test_json_is_in_row_order_with_null_for_the_declined(labelled, sheet, cli):
    done = cli("classify", labelled.path, "--input", sheet, "--json")
    assert [row["label"] for row in done.json] == LABELS
    assert done.json[0] == {
        "label": "n",
        "confidence": Lanes(labelled.path).decide([NORTH])[0].choice.confidence,
    }
    assert done.json[1] == {"label": None, "confidence": None}
    assert "Labelled 2 of 4 rows, declined 2" in done.err
    always = cli("classify", labelled.path, "--input", sheet, "--always", "--json").json
    assert [row["label"] is None for row in always] == [False, False, True, False]


def test_a_csv_keeps_its_title_delimiter_and_cells_and_runs_no_formula(labelled, sheet, cli):
    out = sheet.with_name("out.csv")
    assert cli("classify", labelled.path, "--input", sheet, "--out", out).code == 0
    with out.open(newline="", encoding="utf-8-sig") as file:
        title, header, *rows = csv.reader(file, delimiter=";")
    assert (title, header, rows.pop(2)) == (
        ["Week 12"],
        [*SHEET[0], "predicted_label", "predicted_confidence"],
        [],
    )
    assert [row[:3] for row in rows] == [row[:3] for row in SHEET[1:]]
    assert [row[3] for row in rows] == [f"'{SHEET[1][3]}", "-5", f"'{SHEET[3][3]}", "'+1+1"]
    assert [row[4] or None for row in rows] == LABELS


@pytest.mark.filterwarnings("ignore:.*not read")
def test_every_cell_of_a_csv_is_text_in_a_workbook(labelled, sheet):
    label_file(labelled.path, sheet, out=sheet.with_suffix(".xlsx"))
    cells = openpyxl.load_workbook(sheet.with_suffix(".xlsx")).active[3]
    assert [(c.value, c.data_type) for c in cells[:5]] == [(text, "s") for text in [*SHEET[1], "n"]]
    assert 0.5 < cells[5].value <= 1


@pytest.mark.filterwarnings("ignore:.*only the sheet", "ignore:.*not read")
def test_a_workbook_keeps_its_sheets_types_and_formats(labelled, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["A cover page"])
    table = book.create_sheet("Tickets")
    for row in (["text", "price"], [NORTH, 1.5], [], [QUESTION, "=B2*2"]):
        table.append(row)
    table["B2"].number_format = "0.00"
    book.save(tmp_path / "in.xlsx")
    label_file(labelled.path, tmp_path / "in.xlsx", out=tmp_path / "out.xlsx")
    cover, table = openpyxl.load_workbook(tmp_path / "out.xlsx")
    assert (cover["A1"].value, table["B2"].number_format) == ("A cover page", "0.00")
    assert [row[1:3] for row in table.values] == [
        ("price", "label"),
        (1.5, "n"),
        (None, None),
        ("=B2*2", None),
    ]


@pytest.mark.filterwarnings("ignore:.*not read")
def test_columns_that_hold_no_value_are_kept(labelled, tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "Label"], [NORTH, None, "=LEN(A2)"]):
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    for name in ("out.xlsx", "out.jsonl"):
        label_file(labelled.path, tmp_path / "in.xlsx", out=tmp_path / name)
    header, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert (header[3], row[1:4]) == ("predicted_label", (None, "=LEN(A2)", "n"))
    [written] = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert (written["Label"], written["predicted_label"]) == ("", "n")


@pytest.mark.filterwarnings("ignore:.*not read")
def test_json_and_parquet_keep_their_values(labelled, tmp_path):
    line = f'{{"Text": "{NORTH}", "price": 1.50, "more": {{"a": [1e3, null, "é"]}}'
    (tmp_path / "in.jsonl").write_text(line + "}\n", "utf-8")
    for name in ("out.jsonl", "out.json", "out.tsv"):
        label_file(labelled.path, tmp_path / "in.jsonl", out=tmp_path / name)
    assert (tmp_path / "out.jsonl").read_text("utf-8").startswith(f'{line}, "label": "n", "conf')
    assert json.loads((tmp_path / "out.json").read_bytes())[0]["label"] == "n"
    assert f"{NORTH}\t1.50\t" in (tmp_path / "out.tsv").read_text("utf-8")
    given = pyarrow.table(
        {"text": [SOUTH, QUESTION], "n": pyarrow.array([1, None], pyarrow.int8())}
    )
    pyarrow.parquet.write_table(given, tmp_path / "in.parquet")
    label_file(labelled.path, tmp_path / "in.parquet", out=tmp_path / "out.parquet")
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert (written.select(["text", "n"]), written["label"].to_pylist()) == (given, ["s", None])


def test_bad_requests_lose_nothing(labelled, genome, sheet, cli):
    before = sheet.read_bytes()
    for model, flags, cause in (
        (labelled.path, ("--out", sheet, "--force"), "is also an input"),
        (labelled.path, ("--out", sheet.with_suffix(".ods")), "must end in one of"),
        (labelled.path, ("--skill", "typo"), "has no skill 'typo'"),
        (genome, (), "has no active label skill"),
    ):
        done = cli("classify", model, "--input", sheet, *flags)
        assert (done.code, cause in done.err, sheet.read_bytes()) == (2, True, before)


def test_a_skill_in_quarantine_answers_only_by_name(labelled, sheet, tmp_path, cli):
    skill_gate(path := shutil.copy(labelled.path, tmp_path), "parcels", [], "quarantine")
    assert "name it: parcels" in cli("classify", path, "--input", sheet).err
    done = cli("classify", path, "--input", sheet, "--skill", "parcels", "--json")
    assert [row["label"] for row in done.json] == LABELS and "has not passed its gates" in done.err
