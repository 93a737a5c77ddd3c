"""The demo, and the tutorial and CI recipe of 0.2.0, on the tiny model.

That model cannot copy from a prompt, so it gets a spreadsheet and a request that it can learn.
"""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest

from cmfjax.cli import demo, main
from cmfjax.data import builtin, read_examples
from cmfjax.data.answers import written_calls
from cmfjax.data.responses import is_closed_set
from cmfjax.teach import TeachConfig
from tests.support import manuals, peers, tiny
from tests.support.manuals import ROOT

REQUEST = "We are out of garlic presses, get 15 more"
PARCEL = tiny.parcel(502)
ARGUMENTS = {"item": "x", "count": 1}
TINY = {"learning_rate": 1e-2, "drift_bound": 1e3, "retention_bound": -1.0}


@pytest.fixture(scope="module")
def blocks():
    return lambda page, language: [
        text.replace(REQUEST, PARCEL).replace(peers.SMOLLM2, "base.cmf")
        for text in manuals.earlier()["examples"][page][language]
    ]


@pytest.fixture(scope="module")
def commands(blocks):
    return lambda page: [
        shlex.split(line) for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    ]


def write_sheet(path, numbers):
    with builtin.ORDERS.open() as shipped, path.open("w", newline="") as sheet:
        writer = csv.writer(sheet)
        writer.writerow(next(csv.reader(shipped)))
        for row in tiny.parcel_examples(numbers):
            name = {"n": "order", "s": "send_back"}[row["response"]]
            writer.writerow([row["prompt"], json.dumps({"name": name, "arguments": ARGUMENTS})])


@pytest.fixture(scope="module")
def folder(commands, genome, lesson, tmp_path_factory):
    """Where the tutorial's `teach` has run."""
    folder = tmp_path_factory.mktemp("tutorial")
    shutil.copy(genome, folder / "base.cmf")
    shutil.copy(lesson["general_gate"], folder / "traffic.jsonl")
    write_sheet(folder / "orders.csv", range(0, 1400, 7))
    write_sheet(folder / "held-out.csv", range(3, 283, 7))
    settings = TINY | {name: str(lesson[name]) for name in ("general", "general_gate")}
    (folder / "tiny.toml").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    with chdir(folder), pytest.raises(SystemExit) as stopped:
        main([*commands("tutorial.md")[2][1:], "tiny.toml"])
    assert stopped.value.code == 0
    return folder


@pytest.fixture
def there(folder, monkeypatch):
    monkeypatch.chdir(folder)


@contextmanager
def serving(command):
    program = [sys.executable, "-m", *command, "--port", "0"]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("Ready")).split()[-1]
        finally:
            server.terminate()


def test_the_tutorial(blocks, commands, there, cli, capsys, monkeypatch):
    _, copy, _, own, other, serve, *_ = commands("tutorial.md")
    assert ROOT / copy[1] == builtin.ORDERS
    page = Path("orders.report.html").read_text("utf-8")
    assert 0 < page.index("Base model unchanged") < page.index("G1")
    assert written_calls(cli(*own[1:]).out.strip()).tool_calls[0].name == "order"
    assert "backbone" in cli(*other[1:]).err

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    client, *_ = blocks("tutorial.md", "python")
    with serving(serve) as url:
        exec(client.replace("http://127.0.0.1:8000/v1", url), {})
    assert capsys.readouterr().out == f"orders order {json.dumps(ARGUMENTS)}\n"


def test_tools_that_no_row_lists_are_known_from_the_calls(there, cli):
    schema = {"properties": {name: {} for name in ARGUMENTS}}
    for names, target in {("order", "send_back"): "orders", ("order",): "backbone"}.items():
        Path("tools").write_text(json.dumps([{"name": n, "parameters": schema} for n in names]))
        ran = cli("run", "orders.cmf", "-p", PARCEL, "--tools", "tools", "-n", 1, "--json")
        assert ran.json[0]["target"] == target
    assert "may call send_back(count, item)" in ran.json[0]["reason"]


def test_the_ci_recipe(blocks, commands, there, cli):
    assert TeachConfig(**tomllib.loads(*blocks("ci.md", "toml"))).min_score == 0.8
    assert [cli(*command[1:]).code for command in commands("ci.md")] == [0, 0]
    exec(*blocks("ci.md", "python"), names := {})
    names["test_routes"]()


def test_the_demo_is_the_tutorials_run_and_answers_on_each_lane(
    commands, folder, cli, tmp_path, monkeypatch
):
    flags = commands("tutorial.md")[2][2:]

    def taught_already(config, *_):
        for flag, value in zip(flags[::2], flags[1::2], strict=True):
            assert flag == "--steps" or Path(str(getattr(config, flag[2:]))).name == value
        assert f"--steps {config.steps} " in (ROOT / "docs/tutorials/calls.md").read_text("utf-8")
        shutil.copy(folder / "orders.cmf", config.out)

    monkeypatch.setattr(demo, "teach_and_show", taught_already)
    assert demo._PROMPTS[0] == REQUEST
    monkeypatch.setattr(demo, "_PROMPTS", (PARCEL, *demo._PROMPTS[1:]))
    said = cli("demo", "--model", "base.cmf", "--out", tmp_path).out
    assert re.findall(r"^\[(\w+)\] ", said, re.M) == ["orders", "backbone"]
    assert '[orders] <tool_call>\n{"name": "order"' in said


def test_no_answer_of_the_demo_can_be_looked_up():
    rows = read_examples(builtin.ORDERS)
    items = [json.loads(written_calls(r.response).tool_calls[0].arguments)["item"] for r in rows]
    assert len({*items}) == len(rows) and not is_closed_set(rows)
    assert all(item.lower() in row.prompt.lower() for item, row in zip(items, rows, strict=True))
    assert not any(item in REQUEST for item in items)
