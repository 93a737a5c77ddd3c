"""Evidence that is weaker than it looks is refused, or named in the file."""

import copy
import hashlib
import json

import pytest

from cmfjax import cmf
from cmfjax.data import Row
from cmfjax.data.splits import refuse_reuse
from cmfjax.errors import InputError
from cmfjax.gates import GateError, skill_gate
from cmfjax.gates.checks.route_eval import summarise
from cmfjax.routing import Decision


@pytest.mark.parametrize("mark", ["\u200b", "\ufeff", "- ", "• ", "12. ", "\u2060> "])
def test_a_marked_training_prompt_counts_as_reused(mark):
    marked, plain = Row(mark + "Where is my card?"), Row("Where is my card?")
    for gate, trained in ((marked, plain), (plain, marked)):
        with pytest.raises(InputError, match="was used in training"):
            refuse_reuse([gate], {trained.digest})


def test_digests_in_the_first_sidecars_still_match():
    stored = hashlib.sha256(b"- where is my card").hexdigest()[:32]
    with pytest.raises(InputError, match="was used in training"):
        refuse_reuse([Row("- Where is my card?")], {stored})
    assert Row("-5 degrees").digest != Row("5 degrees").digest


@pytest.mark.parametrize(
    "spelling",
    [
        "Who wrote Hamlet? ({})",
        "Q{}: who wrote Hamlet",
        "so who was it that wrote the play named Hamlet {:c}",
    ],
)
def test_near_copies_of_a_general_prompt_count_once(spelling):
    rows = [Row(spelling.format(0x4E00 + n)) for n in range(520)]
    report = summarise("backbone", rows, [Decision(None, "")] * 520)
    assert (report["n"], report["gate"]["pass"]) == (1, False)


def test_a_recall_on_one_prompt_is_no_evidence(taught, tmp_path):
    assert not summarise("parcels", [Row("a")], [Decision("parcels", "")])["gate"]["pass"]
    repeats = summarise("parcels", [Row("a")] * 6, [Decision("parcels", "")] * 6)
    repeated = taught.report["gates"]["g3_recall"] | repeats
    with pytest.raises(GateError, match="fewer than 6"):
        skill_gate(taught.copy_to(tmp_path), "parcels", [repeated], "active", allow_failed=True)
    report = taught.report["gates"]["g3_recall"] | {"n": 1}
    with pytest.raises(GateError, match="fewer than 6"):
        skill_gate(taught.copy_to(tmp_path), "parcels", [report], "active")


def test_a_loose_bound_and_unchecked_reuse_leave_a_trace(taught, tmp_path, cli):
    path, report = (
        taught.copy_to(tmp_path),
        copy.deepcopy(taught.report["gates"]["g3_false_accepts"]),
    )
    assert cli("info", path, "--json").json["skills"][0]["overrides"] == {}
    report["gate"]["threshold"], report["reuse_checked"] = 0.6, False
    (tmp_path / "g3.json").write_text(json.dumps(report))
    gated = cli(
        "skill-gate", path, "--id", "parcels", "--status", "active", "--gate", tmp_path / "g3.json"
    )
    assert (gated.code, gated.err.count("warning")) == (0, 2)
    detail = cmf.open(path).header["lineage"][-1]["detail"]
    assert detail["overrides"] == {"false_accept_bound": 0.6}
    assert detail["reuse_unchecked"] == ["g3_false_accepts"]
    assert "override parcels: false_accept_bound = 0.6" in cli("info", path).out
