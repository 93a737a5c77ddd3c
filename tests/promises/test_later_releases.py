"""What each release from 0.2.0 on wrote must keep opening. `record.py` makes an archive."""

import json
import tarfile
from pathlib import Path

import pytest

import cmfjax
from cmfjax import cmf
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.teach.report.provenance import gate_uses
from tests.promises import test_stored_files as first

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
    asked = ("run", "both.cmf", "-p", "wx@002~+++|||", "-n", 4)
    before = cli(*asked)
    assert (before.out, before.err.count("`cmfjax regate` renews")) == ("h\n", 1)
    assert cli("regate", "both.cmf").code == 0
    after = cli(*asked)
    assert (after.out, "warning" in after.err) == ("h\n", False)


def test_the_sidecar_and_the_report():
    kept = Evidence.of(cmf.open("both.cmf")).classes["parcels"]
    assert (len(kept.gate_rows), kept.phi.shape[1]) == (40, 64)
    measured = first.read_json("labels.report.json")
    measured["gates"]["g3_recall"]["judged_candidates"] = ["a later candidate"]
    # The LoRA skill's run gated the label skill again.
    assert gate_uses(measured, Path())["gate"]["uses"] == 3


def test_an_audit_report_keeps_its_keys():
    first.compare_audits("labels.cmf")


def test_a_logit_dump(cli):
    first.compare_dumps(cli, "both.cmf", 3)


test_a_trace = first.test_a_trace
test_a_journal_resumes = first.test_a_journal_resumes
test_a_checkpoint_of_the_guard = first.test_a_checkpoint_of_the_guard
test_a_checkpoint_continues = first.test_a_checkpoint_of_version_1_loses_its_nan_and_continues
