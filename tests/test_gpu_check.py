"""The command that is waiting for a GPU, rehearsed on a CPU."""

import json
import os
import shutil
import time

import pytest

from tools.gpu_check import __main__ as command
from tools.gpu_check.parts import Part, run_together

PLANTED = """
import os, time

def sound():
    yield "one", lambda: {"pass": True}

def faulty():
    yield "raises", lambda: 1 / 0
    yield "wrong", lambda: {"pass": False}
    yield "after", lambda: {"rate": 3}

def crashing():
    yield "before", lambda: {"pass": True}
    os._exit(9)

def hanging():
    yield "before", lambda: {"pid": os.getpid()}
    time.sleep(1000)
"""


def test_a_part_that_fails_or_crashes_does_not_stop_the_rest(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    stages = [(1, [Part(name, f"planted:{name}")]) for name in ("faulty", "crashing", "sound")]
    command.run(stages, tmp_path, 600, {"parts": {}}, tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    faulty, crashing, sound = report["parts"].values()
    assert (report["pass"], sound["pass"]) == (False, True)
    assert faulty["fault"] == "failed: raises, wrong"
    assert "ZeroDivisionError" in faulty["log"]
    assert faulty["findings"]["after"] == {"rate": 3}
    assert (crashing["fault"], [*crashing["findings"]]) == ("exited with status 9", ["before"])


def test_a_part_that_hangs_is_stopped_and_keeps_its_findings(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    [outcome] = run_together(
        [Part("a", "planted:hanging")], tmp_path, time.monotonic() + 4
    ).values()
    assert outcome["fault"] == "ran out of time"
    with pytest.raises(ProcessLookupError):
        os.kill(outcome["findings"]["before"]["pid"], 0)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [("a", "a", True), ("a", "b", False), ("a", None, False), (None, None, False)],
)
def test_two_processes_agree_only_if_both_found_the_same_digest(first, second, same):
    def twin(digest):
        return {"findings": {"model": {"sha256": digest} if digest else {"pass": False}}}

    parts = {"identity": twin(first), "identity again": twin(second)}
    assert command.across_processes(parts)["pass"] == same


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="is about having no GPU")
def test_with_no_gpu_it_points_to_the_rehearsal(capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([])
    assert "use --rehearse" in capsys.readouterr().err


@pytest.mark.transformers
def test_a_rehearsal_runs_every_kind_of_part(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is most of its time
    code = command.main(["--rehearse", "--minutes", "30", "--out", str(tmp_path / "out.json")])
    report = json.loads((tmp_path / "out.json").read_text())
    assert code == 0, [part for part in report["parts"].values() if not part["pass"]]
    assert all(part["findings"] for part in report["parts"].values())
    assert {"prefill, tiny", "LoRA step, tiny"} <= report["times_the_peers"].keys()

    def functions(rehearse):
        stages = command.plan(tmp_path, rehearse, record=False)
        return {part.function for _, parts in stages for part in parts}

    assert functions(rehearse=True) == functions(rehearse=False)
