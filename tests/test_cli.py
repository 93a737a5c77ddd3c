"""What the command line does on other people's machines, and with other people's text."""

import io
import os
import signal
import subprocess
import sys

import huggingface_hub
import jax.numpy as jnp
import pytest
from huggingface_hub.errors import GatedRepoError

from cmfjax.cli.output import say
from tests.support import manuals, tiny

PROGRAM = [sys.executable, "-m", "cmfjax"]


def test_help_imports_no_numerical_library():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], "--help"], capture_output=True, text=True
    )
    names = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert "teach" in imports.stdout and "typer" in names
    assert not names & {"jax", "numpy", "scipy", "huggingface_hub"}


def test_help_puts_every_command_under_a_heading(cli):
    said = cli("--help").out
    assert said.index("\nTeach a skill:\n  teach ") < said.index("\ncortiq's commands")
    assert "Other:" not in said and "...\n" not in said.partition("Options:")[2]


def test_no_network(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    command = [*PROGRAM, "convert", "--model", "owner/name", "--output", tmp_path / "m.cmf"]
    outcome = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr.count("\n")) == (2, 1)
    assert "cannot be downloaded" in outcome.stderr
    assert not list(tmp_path.glob("m.cmf*"))


def test_a_gated_model(tmp_path, cli, monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    outcome = cli("convert", "--model", "owner/name", "--output", tmp_path / "m.cmf")
    assert (outcome.code, list(tmp_path.iterdir())) == (2, [])
    assert "owner/name is gated; accept its terms" in outcome.err


@pytest.mark.parametrize("allocate", [bytearray, jnp.ones])
def test_too_little_memory(checkpoint, tmp_path, cli, monkeypatch, allocate):
    # At the last step of writing, when there is the most to leave behind.
    monkeypatch.setattr(os, "fsync", lambda _: allocate(1 << 55)[0].item())
    outcome = cli("convert", "--model", checkpoint, "--output", tmp_path / "m.cmf")
    assert (outcome.code, list(tmp_path.iterdir())) == (2, [])
    assert outcome.err.startswith("error: out of memory")


def test_ctrl_c(genome, lesson, tmp_path):
    flags = ["--model", genome, "--id", "p", "--examples", lesson["examples"], "--out", "p.cmf"]
    # A job in the background inherits an ignored SIGINT.
    start = "from signal import *; signal(SIGINT, default_int_handler); import cmfjax.__main__"
    command = [sys.executable, "-c", start, "teach", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Expect about") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 130
    assert "Interrupted" in said and "Traceback" not in said
    assert [path.name for path in tmp_path.iterdir()] == ["p.cmf.work"]


def test_control_codes_and_markup_are_shown_and_not_obeyed(genome, tmp_path, cli):
    path = tiny.write_jsonl(tmp_path / "[red]\x1b[2J.jsonl", [{"ask": "a"}])
    outcome = cli("run", genome, "--prompts-jsonl", path)
    assert "[red]\\x1b[2J.jsonl line 1" in outcome.err


def test_a_terminal_that_is_not_utf8_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    say("café 猫")
    assert terminal.buffer.getvalue() == b"caf\xe9 \\u732b\n"


def test_a_second_name_for_a_flag_is_only_ever_upstreams():
    second = {
        (name.removeprefix("cmfjax "), *long[1:])
        for name, command in manuals.commands().items()
        for param in command.params
        if len(long := [flag for flag in param.opts if flag.startswith("--")]) > 1
    }
    aprender = ("--save-tensor", "--save-tensor-dir", "--save-tensor-layers")
    assert second == {
        *((command, flag) for command in ("trace", "trace-transformers") for flag in aprender),
        *(("route-fit", flag) for flag in ("--skill-prompts", "--general-prompts", "--rank")),
        *(("grow", flag) for flag in ("--corpus", "--lr")),
        ("lookup-build", "--general-prompts"),
        ("dump-logits", "--tokens"),
        ("convert", "--output"),
        ("run", "--skill"),
    }
