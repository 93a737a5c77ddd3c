import pytest

from cmfjax import cmf
from cmfjax.data import Row
from cmfjax.errors import InputError
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence, near_miss_class
from cmfjax.routing.fitting.fit import FitSettings, Prompts, fit_router, refit_router
from cmfjax.skills.ffn.record import append_ffn_skill
from tests.support import tiny


def parcels(numbers):
    return [Row(tiny.parcel(number)) for number in numbers]


def returns(numbers):
    return [Row(f"{tiny.parcel(2 * n + 1).rpartition(' ')[0]} back") for n in numbers]


def targets(path, rows):
    lanes = Lanes(path, include_quarantine=True)
    return [decision.skill for decision in lanes.decide([row.prompt for row in rows])]


@pytest.fixture
def general(lesson):
    return Prompts([Row(row["prompt"]) for row in tiny.read_jsonl(lesson["general"])])


def test_near_misses_are_turned_away_counted_apart_and_kept_for_refits(taught, general, tmp_path):
    path, unseen = taught.copy_to(tmp_path), returns(range(1, 200, 5))
    skill, near = (
        Prompts(parcels(range(0, 1400, 7))),
        Prompts(returns(range(0, 500, 5)), gate=unseen),
    )
    assert targets(path, unseen).count("parcels") > 30
    measured = fit_router(path, "parcels", skill, general, FitSettings(), near_miss=near)[
        "measured"
    ]
    assert (measured["n_general"], measured["n_near_miss"]) == (300, 100)
    refit_router(path)
    fit_router(path, "parcels", skill, general, FitSettings())
    assert targets(path, unseen).count("parcels") <= 2
    assert targets(path, parcels(range(3, 283, 7))).count("parcels") >= 36
    assert Evidence.of(cmf.open(path)).classes[near_miss_class("parcels")].gate_rows == unseen


def test_a_skill_that_is_left_out_does_not_compete_and_can_come_back(taught, general, tmp_path):
    path, unseen = taught.copy_to(tmp_path), parcels(range(3, 283, 7))
    ffn = {2: Lanes(path).lane().weights.layers[2].ffn}
    append_ffn_skill(path, "newer", ffn, "cmf-im-v1", {})
    skill = Prompts(parcels(range(0, 1400, 7)))
    with pytest.raises(InputError, match="typo"):
        fit_router(path, "newer", skill, general, FitSettings(), leave_out=["typo"])
    fit_router(path, "newer", skill, general, FitSettings(), leave_out=["parcels"])
    assert set(targets(path, unseen)) == {"newer"}
    refit_router(path, leave_out=["newer"], bring_back=["parcels"])
    assert set(targets(path, unseen)) == {"parcels"}


def test_another_backend_is_warned_of_with_the_prompts_nearest_the_threshold(
    taught, lesson, tmp_path, cli
):
    path = taught.copy_to(tmp_path)
    command = ["route-eval", path, "--prompts-jsonl", lesson["gate_examples"], "--json"]
    assert "backend" not in cli(*command, "--expect", "parcels").err
    cmf.update_header(path, lambda header: header["router"]["measured"].update(phi_backend="tpu"))
    outcome = cli(*command, "--expect", "parcels")
    assert "fitted on the tpu backend" in outcome.err
    report = outcome.json
    distances = sorted((abs(r["score"] - report["margin"]), r["line"]) for r in report["rows"])
    assert [row["line"] for row in report["near_threshold"]] == [n for _, n in distances[:5]]
