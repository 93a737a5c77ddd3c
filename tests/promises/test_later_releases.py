"""What each release from 0.2.0 on wrote must keep opening. `record.py` makes an archive."""

import json
import tarfile
from pathlib import Path

import jax.numpy as jnp
import pytest

import cmfjax
from cmfjax import cmf
from cmfjax._io.progress import silent
from cmfjax._io.remote import Remote
from cmfjax.data import read_prompts
from cmfjax.replay import loop
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.teach.report.provenance import gate_uses
from cmfjax.teach.teacher.calls import Calls
from tests.promises import test_stored_files as first
from tests.support import tiny

ARCHIVES = sorted(Path(__file__).parent.glob("stored-*.tar.xz"))[1:]


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.name)
def among_the_stored_files(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_this_version_has_an_archive():
    assert f"stored-{cmfjax.__version__}.tar.xz" in [path.name for path in ARCHIVES]


def test_a_label_skill_and_a_lora_skill_route_and_answer(cli):
    assert cli("verify", "both.cmf").code == cli("genome-verify", "base.cmf", "both.cmf").code == 0
    expected = json.loads(Path("expected.json").read_text())
    replies = Lanes("both.cmf").run([answer["prompt"] for answer in expected["answers"]], 4)
    assert [reply.decision.target for reply in replies] == ["parcels", "weather", "backbone"]
    assert [reply.text for reply in replies] == ["s", "h", expected["answers"][2]["text"]]
    assert replies[0].decision.choice.confidence == pytest.approx(expected["confidence"], abs=1e-3)


def test_skills_stay_active_and_regate_renews_their_proof(cli):
    prompt = json.loads(Path("expected.json").read_text())["answers"][1]["prompt"]
    asked = ("run", "both.cmf", "-p", prompt, "-n", 4, "--rows", 3)
    before = cli(*asked)
    assert (before.out, before.err.count("`cmfjax regate` renews")) == ("h\n", 1)
    assert cli("regate", "both.cmf", "--rows", 3).code == 0
    after = cli(*asked)
    assert (after.out, "warning" in after.err) == ("h\n", False)


def test_the_sidecar_and_the_report():
    kept = Evidence.of(cmf.open("both.cmf")).classes["parcels"]
    assert (len(kept.gate_rows), kept.phi.shape[1]) == (40, 96 if kept.lesson else 64)
    measured = first.read_json("labels.report.json")
    measured["gates"]["g3_recall"]["judged_candidates"] = ["a later candidate"]
    # The LoRA skill's run gated the label skill again.
    assert gate_uses(measured, Path())["gate"]["uses"] == 3


@pytest.mark.parametrize("among_the_stored_files", ARCHIVES[:1], indirect=True)
def test_a_checkpoint_from_0_2_0_continues():
    first.test_a_checkpoint_of_version_1_loses_its_nan_and_continues()


@pytest.mark.parametrize("among_the_stored_files", ARCHIVES[1:], indirect=True)
def test_a_log_a_teachers_journal_and_a_tape():
    assert [row.prompt for row in read_prompts("traffic.jsonl")] == [tiny.parcel(503)]
    nobody = Remote("teacher", "http://127.0.0.1:1/v1", "large")
    assert len(Calls(nobody, Path("asked.teacher.jsonl"), 0, silent)._known) == 120
    tape = loop.Tape.load("tape.json")
    assert (
        loop.verify(lambda x, step: x + step, jnp.zeros(2), [1.0, 2.0], tape).status == "verified"
    )


def test_an_audit_report_keeps_its_keys():
    first.compare_audits("labels.cmf")


def test_a_logit_dump(cli):
    first.compare_dumps(cli, "both.cmf", 3)


test_a_trace = first.test_a_trace
test_a_journal_resumes = first.test_a_journal_resumes
test_a_checkpoint_of_the_guard = first.test_a_checkpoint_of_the_guard
