import copy
import json

import pytest

from cmfjax import cmf
from cmfjax.errors import InputError
from cmfjax.gates import GateError, genome_verify, skill_gate
from tests.support import edits, tiny


@pytest.fixture
def ungated(taught, tmp_path):
    path = taught.copy_to(tmp_path)
    cmf.update_header(
        path, lambda header: header["skills"][0].update(status="quarantine", gate=None)
    )
    return path


@pytest.fixture
def reports(taught):
    return copy.deepcopy(taught.report["gates"])


def assert_refused(path, reports, message):
    before = path.read_bytes()
    with pytest.raises(GateError, match=message):
        skill_gate(path, "parcels", list(reports.values()), "active")
    assert path.read_bytes() == before


def test_all_gates_activate_and_no_prompt_enters_the_file(ungated, reports):
    assert skill_gate(ungated, "parcels", list(reports.values()), "active")["auto_routable"]
    assert tiny.parcel(7).encode() not in ungated.read_bytes()


@pytest.mark.parametrize("name", ["g1", "g2", "g3_false_accepts", "g3_recall", "quality"])
def test_every_gate_is_needed_and_must_pass(ungated, reports, name):
    assert_refused(ungated, {k: v for k, v in reports.items() if k != name}, f"{name} is missing")
    reports[name].get("gate", reports[name])["g2_pass" if name == "g2" else "pass"] = False
    assert_refused(ungated, reports, f"{name} failed")


@pytest.mark.parametrize("order", [1, -1])
def test_a_passing_report_never_hides_a_failing_one(ungated, reports, order):
    failing = reports["g3_recall"] | {"gate": reports["g3_recall"]["gate"] | {"pass": False}}
    both = [*(reports | {"again": failing}).items()]
    assert_refused(ungated, dict(both[::order]), "g3_recall failed")


def test_another_tools_failing_report_counts(ungated, reports):
    assert_refused(ungated, reports | {"other": {"gate": {"pass": False}}}, "a gate failed")


def test_a_file_that_changes_during_the_check_is_not_activated(ungated, reports, monkeypatch):
    update = cmf.update_header

    def after_another_writer(path, edit):
        update(path, lambda header: header["routing"].update(novelty_theta=0.99))
        return update(path, edit)

    monkeypatch.setattr(cmf, "update_header", after_another_writer)
    with pytest.raises(InputError, match="changed while its gates were checked"):
        skill_gate(ungated, "parcels", list(reports.values()), "active")
    assert cmf.open(ungated).skill("parcels")["status"] == "quarantine"


def test_reports_do_not_survive_a_changed_system_prompt(ungated, reports):
    frame = {"system": "Answer in French."}
    cmf.update_header(ungated, lambda header: header["skills"][0]["origin"].update(frame=frame))
    assert_refused(ungated, reports, "this version")


def test_reports_do_not_survive_a_changed_threshold(ungated, reports):
    cmf.update_header(ungated, lambda header: header["routing"].update(novelty_theta=0.99))
    assert_refused(ungated, reports, "g3_false_accepts was measured with another router")


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(edits.UP, "another backbone"), (f"skill.parcels.{edits.UP}", "this version")],
)
def test_reports_do_not_survive_changed_weights(ungated, reports, tensor, message):
    edits.swap_rows(ungated, tensor)
    assert_refused(ungated, reports, message)


def test_a_file_compared_with_itself_is_no_evidence(ungated, reports):
    assert_refused(ungated, reports | {"g1": genome_verify(ungated, ungated)}, "already held")


def test_an_override_is_written_to_the_lineage(ungated, reports, tmp_path, cli):
    reports["g3_recall"]["gate"]["pass"] = False
    command = ["skill-gate", ungated, "--id", "parcels", "--status", "active"]
    for name, report in reports.items():
        (tmp_path / name).write_text(json.dumps(report))
        command += ["--gate", tmp_path / name]
    assert cli(*command).code == cli(*command, "--allow-unmeasured").code == 1
    assert cli(*command, "--allow-failed").code == 0
    assert cmf.open(ungated).header["lineage"][-1]["detail"]["allow_failed"] == ["g3_recall failed"]


def test_a_refit_needs_both_route_evals_again(taught, lesson, tmp_path, cli):
    path = taught.copy_to(tmp_path)
    sets = ["--skill-prompts", lesson["examples"], "--general-prompts", lesson["general"]]
    assert cli("route-fit", path, "--id", "parcels", *sets, "--rank", 4).json["stale_regate"] == [
        "parcels"
    ]
    command = ["skill-gate", path, "--id", "parcels", "--status", "active"]
    for expect, prompts in (("backbone", "general_gate"), ("parcels", "gate_examples")):
        assert cli(*command).code == 1
        evaluate = [
            "route-eval",
            path,
            "--prompts-jsonl",
            lesson[prompts],
            "--expect",
            expect,
            "--json",
        ]
        assert cli(*evaluate).json["status"] == "vacuous"
        (tmp_path / expect).write_text(cli(*evaluate, "--include-quarantine").out)
        command += ["--gate", tmp_path / expect]
    assert cli(*command).json["auto_routable"]


def test_retiring_needs_no_gate(taught, tmp_path, cli):
    path = taught.copy_to(tmp_path)
    result = cli("skill-gate", path, "--id", "parcels", "--status", "retired").json
    assert (result["auto_routable"], result["calibration_stale"]) == (False, True)
    assert cmf.open(path).header["lineage"][-1]["event"] == "skill_retired"
