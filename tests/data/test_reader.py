import csv
import datetime
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from cmfjax.data import Columns, read_examples, read_prompts
from cmfjax.errors import InputError
from tests.support import manuals

pytestmark = pytest.mark.filterwarnings("error")
PAIRS = [('Größe, "XL"; bitte?\u2028你好', "1.50"), ("two\nlines", "true"), ("מה השעה", "007")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(header=("prompt", "response"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def chat(prompt, response):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def workbook(formats=None, **sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([*row])
        for place, number_format in (formats or {}).items():
            sheet[place].number_format = number_format
    book.save(stream)
    return stream.getvalue()


def parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


TYPED = [(prompt, value) for (prompt, _), value in zip(PAIRS, (1.5, True, 7), strict=True)]
CLEAN = jsonl(ROWS)
SAVED_AS = {
    "clean.jsonl": CLEAN,
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "crlf_and_blank_rows.jsonl": "\r\n" + CLEAN.replace("\n", "\r\n\r\n"),
    "numbers.jsonl": CLEAN.replace('"1.50"', "1.50").replace('"true"', "true"),
    "joined.jsonl": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "text_label.jsonl": CLEAN.replace("prompt", "Text").replace("response", "label"),
    "completion.jsonl": CLEAN.replace("response", "completion"),
    "alpaca.jsonl": jsonl(
        {"instruction": p, "input": "", "output": r, "text": f"### {p}\n### {r}"} for p, r in PAIRS
    ),
    "messages.jsonl": jsonl({"messages": chat(p, r)} for p, r in PAIRS),
    "prompt_and_messages.jsonl": jsonl({"prompt": p, "messages": chat(p, r)} for p, r in PAIRS),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "jsonl.txt": CLEAN,
    "clean.csv": table(),
    "excel.CSV": table(delimiter=";").encode("utf-8-sig"),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "clean.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "case.csv": table([" Question", "ANSWER "]),
    "title.csv": "Text,\nExported on Monday,\n,\n" + table() + ",\n\n",
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "more_columns.csv": table(["", "label", "text", ""], [(1, r, p, "") for p, r in PAIRS]),
    "spaced.csv": "text, label\n"
    + table(quoting=csv.QUOTE_ALL).partition("\n")[2].replace('","', '", "'),
    "clean.jsonl.gz": gzip.compress(CLEAN.encode()),
    "clean.CSV.GZ": gzip.compress(table().encode("utf-8-sig")),
    "clean.xlsx": workbook(rows=[("prompt", "response"), *PAIRS]),
    "typed.xlsx": workbook(
        {"B4": "0.00", "B6": "000"}, rows=[["Tickets"], [], ["Text", "Label"], *TYPED]
    ),
    "clean.parquet": parquet(ROWS),
    "messages.parquet": parquet([{"messages": chat(p, r)} for p, r in PAIRS]),
    "joined.csv": b"".join(table(rows=[pair]).encode("utf-8-sig") for pair in PAIRS),
}


@pytest.fixture
def save(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return write


def pairs(rows):
    return [(row.prompt, row.response) for row in rows]


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them(save, name):
    path = save(name, SAVED_AS[name])
    assert pairs(read_examples(path)) == PAIRS
    assert pairs(read_prompts(path)) == [(prompt, None) for prompt, _ in PAIRS]


def test_rows_know_the_line_that_they_start_on(save):
    for name, lines in {"title.csv": [5, 6, 8], "array.json": [2, 6, 10]}.items():
        assert [row.line for row in read_examples(save(name, SAVED_AS[name]))] == lines


def test_plain_text_has_one_prompt_a_line(save):
    rows = read_prompts(save("a.txt", '[urgent] "Quoted"\n\n  question, please \n'))
    assert [(row.line, row.prompt) for row in rows] == [
        (1, '[urgent] "Quoted"'),
        (3, "question, please"),
    ]


def test_one_column_needs_no_quotes_and_a_scripts_tsv_has_none(save):
    assert read_prompts(save("a.csv", "Prompt\nWell, why; how?\n"))[0].prompt == "Well, why; how?"
    rows = read_examples(save("a.tsv", 'text\tlabel\n"Hi" she said\ta\n"Open\tb\n'))
    assert pairs(rows) == [('"Hi" she said', "a"), ('"Open', "b")]


def test_an_instruction_keeps_its_input(save):
    path = save("a.jsonl", jsonl([{"instruction": "Translate", "input": "Hund", "output": "dog"}]))
    assert pairs(read_examples(path)) == [("Translate\n\nHund", "dog")]
    assert pairs(read_examples(path, Columns("input"))) == [("Hund", "dog")]


def test_other_columns_can_be_named(save):
    columns = Columns("customer message", "Text")
    path = save("a.csv", "Tickets\n" + table(["Customer Message", "text"]))
    assert pairs(read_examples(path, columns)) == PAIRS
    usual = save("b.jsonl", CLEAN)
    assert pairs(read_examples(usual, columns.if_present())) == PAIRS
    with pytest.raises(InputError, match=r"line 1: no column 'customer message'.*'prompt'"):
        read_examples(usual, columns)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"prompt": "a",\n{"prompt": "b"}', "not valid JSON"),
        (b'{"ask": "a"}', "no \"prompt\"; the row has .'ask'.*--prompt-column"),
        (b'{"prompt": "a"}', 'no "response"'),
        (b'{"prompt": "a", "label": NaN}', 'no "response": "label" is empty'),
        (b'{"text": "a", "question": "b"}', '"text" or "question" could be the prompt'),
        (b'{"text": "a", "answer": 1, "label": 2}', '"answer" or "label" could be the response'),
        (b'{"prompt": ["a"], "response": "b"}', '"prompt" must be text'),
        (b'{"prompt": "a", "prompt": "b"}', "the key 'prompt' comes twice"),
        (b'{"prompt": "a", "Prompt": "b"}', 'two columns are named "prompt"'),
        (b'{"prompt": "a", "tool_call": "f(1)"}', "a tool call must be JSON"),
        (b"[1]", "expected an object"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud800"}', '"prompt" is not valid Unicode'),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_its_line(save, bad, message):
    with pytest.raises(InputError, match=f"a.jsonl line 5: {message}"):
        read_examples(save("a.jsonl", CLEAN.encode() + b"\n" + bad))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Hello,greeting\nWhy?,question\nBye,bye\n", "no header.*'Hello,greeting'"),
        ("a.csv", "text,label,Label\na,b,c\n", 'line 1: two columns are named "label"'),
        ("a.csv", "text,label\na,b\nWell, why,c\n", "line 3: more cells than headings"),
        ("a.csv", 'text,label\n"Open,a\nb,c\n', "line 2: not valid CSV"),
        ("a.csv", "prompt,text,label\n,b,c\n", 'line 2: no "prompt": "prompt" is empty'),
        ("a.csv", "text,label\n", "holds no prompts"),
        ("a.csv", "", "holds no prompts"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.ods", "PK", "save it as CSV"),
        ("a.zip", "PK", "unpack it first"),
        ("a.xlsx", "PK", "cannot be read as an Excel workbook"),
        ("a.xlsx", workbook(rows=PAIRS), "no header row"),
        ("a.xlsx", workbook(rows=[("text", "label"), ("a", "=A2")]), "line 2: .*no saved value"),
        ("a.parquet", parquet(ROWS)[:-9], "cannot be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], "is damaged"),
        ("a.jsonl.gz", CLEAN, "Not a gzipped file"),
        ("a.csv", "Where is my card\nquestion\nhello\n", "no header.*'Where is my card'"),
        ("a.tsv", 'text\tlabel\n"Lost\ta\nTop up\tb\n5"\tc\n', "line 2: a quote .* on line 4"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_an_unclear_file_is_refused_with_the_cause(save, name, text, message):
    with pytest.raises(InputError, match=message):
        read_examples(save(name, text))


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as sparse:
        sparse.truncate(3 << 29)
    with pytest.raises(InputError, match=r"1\.5 GiB, and the limit is 1 GiB"):
        read_prompts(tmp_path / "a.jsonl")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.xlsx", "a.parquet"])
def test_the_limit_holds_for_what_a_file_unpacks_to(save, monkeypatch, name):
    monkeypatch.setattr("cmfjax.data.records.MAX_BYTES", 20_000)
    texts = [letter * 30_000 for letter in "ab"]
    data = {
        "a.jsonl.gz": gzip.compress(jsonl(texts).encode()),
        "a.xlsx": workbook(rows=[[text] for text in ("prompt", *texts)]),
        "a.parquet": parquet([{"prompt": text} for text in texts]),
    }
    with pytest.raises(InputError, match="unpacks to over"):
        read_prompts(save(name, data[name]))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "text,label,id\nHi, where is it,card\nTop up,top,\n", "line 2: read as .'Hi'"),
        ("a.csv", "text,label\nHi, where is it\nTop up,top\n", "line 2: read as .'Hi'"),
        ("a.csv", 'text,label\n"Lost,a\nTop up,b\n5",c\n', "line 2: a quote .* on line 4"),
        ("a.csv", "Lost,a\ntext,label\nTop up,b\n", "line 1 is not read"),
        ("a.csv", "text,,label\nLost,my card,a\n", "not read: 'column 2'"),
        (
            "a.xlsx",
            workbook(May=[("text", "label"), "ab"], June=["cd"]),
            "'May' is read, not .'June'",
        ),
        (
            "a.xlsx",
            workbook({"B2": "# ?/?"}, rows=[("text", "label"), ("a", 0.5)]),
            "as it is stored",
        ),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_doubtful_reading_gets_a_warning(save, name, data, message):
    with pytest.warns(UserWarning, match=message):
        read_examples(save(name, data))


@pytest.mark.parametrize("delimiter", ",\t")
def test_cells_of_code_and_of_several_lines_are_no_stray_quotes(save, delimiter):
    rows = [("a", "def f():\n\treturn 1"), ("b", "Dear Al\nwell, no"), ("c", "    f(1, 2)")]
    assert (
        pairs(read_examples(save("a.csv", table(rows=rows, delimiter=delimiter, quoting=1))))
        == rows
    )


def test_a_workbooks_cells_are_read_as_they_are_shown(save):
    cells = {
        0.25: "25%",
        0.1 + 0.2: "0.3",
        datetime.date(2024, 2, 1): "2024-02-01",
        0: "0",
        "a_x000D_\nb": "a\nb",
    }
    rows = [("prompt", "response"), *(("a", cell) for cell in cells)]
    read = read_examples(save("a.xlsx", workbook({"B2": "0%"}, rows=rows)))
    assert [(row.line, row.response) for row in read] == [*enumerate(cells.values(), 2)]


def test_parquet_does_not_lend_one_row_the_keys_of_another(save):
    values = [{"city": "Oslo"}, {"days": 2}]
    path = save("a.parquet", parquet([{"prompt": "a", "response": value} for value in values]))
    with pytest.warns(UserWarning, match=r"\['city', 'days'\] are left out where they are null"):
        assert [json.loads(row.response) for row in read_examples(path)] == values


def test_another_encoding_is_named_and_never_guessed(save):
    path = save("a.csv", "text,label\nGröße?,€\n".encode("cp1252"))
    assert pairs(read_examples(path, Columns(encoding="cp1252"))) == [("Größe?", "€")]
    with pytest.raises(InputError, match=r"line 2: not UTF-8.*--encoding"):
        read_examples(path)
    with pytest.raises(InputError, match="'hex' is no text encoding"):
        read_examples(path, Columns(encoding="hex"))


def test_every_command_that_reads_columns_takes_an_encoding(save, genome, cli):
    every = map(manuals.flags_of, manuals.commands().values())
    reading = [flags for flags in every if "--prompt-column" in flags]
    assert len(reading) > 8 and all("--encoding" in flags for flags in reading)
    run = "run", genome, "-n", 1, "--greedy", "--json"
    latin = "--prompts-jsonl", save("a.txt", "Größe?".encode("cp1252")), "--encoding", "cp1252"
    assert cli(*run, *latin).json == cli(*run, "--prompts-jsonl", save("b.txt", "Größe?")).json
