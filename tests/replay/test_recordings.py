"""Against runs, verdicts, reports and errors recorded with areev 1.13.2."""

import json

import pytest

from cmfjax.replay import Plan, PlanError, Recording, shadow, verify
from cmfjax.replay.drivers import rehearsal
from cmfjax.replay.messages import ClockReading
from cmfjax.replay.plans.catalog import Catalog
from cmfjax.replay.values.comparison import first_difference

NAMES = "ask branch budget cancel cycle diamond fanout linear retry subgraph"


@pytest.fixture(params=NAMES.split())
def scenario(shared, request):
    return json.loads((shared / "areev" / "scenarios" / f"{request.param}.json").read_text())


def test_every_checkpoint_is_reproduced(scenario):
    stored = scenario["runs"] + scenario["child_runs"]
    runs = Recording.from_json(scenario | {"runs": stored}).runs
    for run, recorded in zip(runs, stored, strict=True):
        result = verify(run)
        assert (result.mismatch, len(result.matched)) == (None, len(recorded["checkpoints"]))
        assert recorded["verify"]["verified"] == (run.run_id != "cancel-mid-retry")
        if recorded["verify"]["verified"]:
            for ours, theirs in zip(
                result.to_json()["steps"], recorded["verify"]["steps"], strict=True
            ):
                assert (ours["superstep"], ours["ok"]) == (theirs["superstep"], theirs["ok"])


def corrected(name, row, ours):
    """areev's row, with each documented difference applied."""
    if name.startswith("rebound") or row.get("note") == "replay did not terminate":
        assert ours["verdict"] == ours["candidate_outcome"] == "out_of_support"
        assert len(ours["out_of_support"]) == 1
        return ours
    if name.startswith("identical"):
        assert ours["identity"]["consistent"]
        identity = row.get("identity", ours["identity"]) | {"consistent": True}
        retried = {"effects_replayed": 3} if row["run_id"] == "cancel-mid-retry" else {}
        return row | retried | {"identity": identity}
    return row


def test_every_shadow_matches(scenario):
    recording = Recording.from_json(scenario)
    for candidate in scenario["candidates"]:
        if "error" in candidate:
            with pytest.raises(PlanError, match=candidate["error"][:8]):
                shadow(recording, Plan.from_json(candidate["plan"]))
            continue
        theirs, ours = candidate["report"], shadow(recording, Plan.from_json(candidate["plan"]))
        pairs = list(zip(theirs["runs"], ours["runs"], strict=True))
        expected = [corrected(candidate["name"], *pair) for pair in pairs]
        assert first_difference(expected, ours["runs"]) is None, candidate["name"]
        assert ours.keys() == theirs.keys()
        if all(a["verdict"] == b["verdict"] for a, b in pairs):
            for key in ("totals", "no_worse", "out_of_support_fraction"):
                assert ours[key] == theirs[key]


def test_plan_errors_have_areevs_codes(shared):
    for case in json.loads((shared / "areev" / "plan_checks.json").read_text())["cases"]:
        try:
            Catalog({}, {}).pin(Plan.from_json(case["plan"]))
            code = None
        except PlanError as error:
            code = error.code
        assert code == (case["error"] and case["error"][:8]), case["name"]


def leaves(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        if value[key] and isinstance(value[key], dict | list):
            yield from leaves(value[key])
        else:
            yield value, key


def test_changing_any_value_of_any_checkpoint_fails_verify(scenario):
    recording = Recording.from_json(scenario)
    for run in recording.runs:
        for checkpoint in run.checkpoints:
            for holder, key in list(leaves(checkpoint.scheduler)):
                original = holder[key]
                changes = [original + 1, float(original)] if type(original) is int else ["changed"]
                for holder[key] in [*changes, 1] if original is True else changes:
                    assert not verify(run).verified, (run.run_id, checkpoint.superstep, key)
                holder[key] = original


def test_dropping_the_last_checkpoints_fails_verify(scenario):
    for run in scenario["runs"]:
        for kept in range(len(run["checkpoints"])):
            cut = run | {"checkpoints": run["checkpoints"][:kept]}
            [parsed] = Recording.from_json(scenario | {"runs": [cut]}).runs
            # Cut back to its park, a run canceled there is a whole run that still waits.
            parked = run["run_id"] == "cancel-while-parked"
            parked &= bool(kept) and "Open" in parsed.checkpoints[-1].scheduler["phase"]
            assert verify(parsed).verified == parked, (run["run_id"], kept)


@pytest.fixture
def linear(shared):
    return json.loads((shared / "areev/scenarios/linear.json").read_text())


def test_a_rehearsal_compares_its_own_checkpoints_and_has_an_end(linear, monkeypatch):
    def first_row():
        return shadow(Recording.from_json(linear), linear["plan_hash"])["runs"][0]

    assert first_row()["identity"]["consistent"]
    readings = iter(range(10**6, 10**7, 1000))
    monkeypatch.setattr(
        rehearsal._Rehearsal, "_reading", lambda *_, **__: ClockReading(next(readings))
    )
    assert not first_row()["identity"]["consistent"]
    monkeypatch.setattr(rehearsal, "MOST_STEPS", 1)
    assert first_row()["verdict"] == "out_of_support" and "did not end" in first_row()["note"]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        *(({name: None}, f"{name} is null") for name in ("edges", "bindings", "retries")),
        ({"retrys": {"a": 1}}, "unknown field 'retrys'"),
        (
            {"edges": [{"src": "a", "dst": "a", "max_cycles": 1, "when": "x"}]},
            "unknown field 'when'",
        ),
    ],
)
def test_no_field_of_a_draft_is_passed_over(extra, words):
    with pytest.raises(PlanError, match=words):
        Plan.from_json({"nodes": ["a"]} | extra)


def test_a_run_that_reads_memory_is_out_of_support_and_the_others_stand(linear):
    run = linear["runs"][0]
    linear["workflows"]["other"] = linear["plan"] | {"reads": {"a": {}}}
    linear["runs"].append(run | {"manifest": run["manifest"] | {"plan_hash": "other"}})
    first, *_, reader = Recording.from_json(linear).runs
    assert verify(first).verified and "memory-read" in verify(reader).mismatch.message
