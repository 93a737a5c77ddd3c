import json

import pytest

from cmfjax.data import read_examples, read_prompts
from cmfjax.errors import InputError

ROWS = [{"prompt": "Größe?\u2028你好", "response": "1.50"}, {"prompt": "b", "response": "true"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", CLEAN.encode()),
        ("a.jsonl", CLEAN.encode("utf-8-sig")),
        ("a.jsonl", CLEAN.encode("utf-16")),
        ("a.jsonl", ("\r\n" + CLEAN.replace("\n", "\r\n\r\n")).encode()),
        ("a.jsonl", CLEAN.replace('"1.50"', "1.50").replace('"true"', "true").encode()),
        ("a.jsonl", CLEAN.replace("prompt", "Text").replace("response", "label").encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    rows = read_examples(tmp_path / name)
    assert [{"prompt": row.prompt, "response": row.response} for row in rows] == ROWS


def test_plain_text_has_one_prompt_a_line(tmp_path):
    (tmp_path / "a.txt").write_text('"Quoted" first\n\n  second \n')
    rows = read_prompts(tmp_path / "a.txt")
    assert [(row.line, row.prompt) for row in rows] == [(1, '"Quoted" first'), (3, "second")]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"prompt": "a",', "not valid JSON"),
        (b'{"question": "a"}', 'no "prompt"'),
        (b'{"prompt": "a"}', 'no "response"'),
        (b'{"prompt": ["a"], "response": "b"}', '"prompt" must be text'),
        (b"[1]", "expected an object"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, bad, message):
    (tmp_path / "a.jsonl").write_bytes(CLEAN.encode() + b"\n" + bad)
    with pytest.raises(InputError, match=f"a.jsonl line 4: {message}"):
        read_examples(tmp_path / "a.jsonl")
