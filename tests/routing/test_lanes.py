import jax
import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.cmf.hashing import hex64
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import skills_hash
from tests.support import tiny

PARCEL, GENERAL = tiny.parcel(502), "who wrote Hamlet"


def test_each_lane_of_a_mixed_batch_equals_its_cold_run(taught, genome):
    lanes = Lanes(taught.path)
    prompts = [PARCEL, GENERAL, tiny.parcel(503), "who wrote Emma"]
    replies = lanes.run(prompts, 6)
    assert [reply.decision.target for reply in replies] == ["parcels", "backbone"] * 2
    assert replies == [Lanes(taught.path).run([prompt], 6)[0] for prompt in prompts]
    assert replies[1].text == Lanes(genome).run([GENERAL], 6)[0].text
    shared_prefix = {
        route: lanes.run([PARCEL], 6, route=route)[0].text for route in ("parcels", "backbone")
    }
    assert shared_prefix == {"parcels": "n", "backbone": Lanes(genome).run([PARCEL], 6)[0].text}


def test_a_lane_adds_only_the_skills_own_arrays(taught):
    lanes = Lanes(taught.path)
    backbone, skill = (
        {id(x) for x in jax.tree.leaves(lanes.lane(name).weights)} for name in (None, "parcels")
    )
    assert len(skill - backbone) == 3


def test_thresholds_survive_saving_bit_for_bit(taught):
    router, fitted = Lanes(taught.path).policy.router, taught.report["router"]["measured"]
    for name in ("margin", "temperature", "novelty_theta"):
        assert np.unique(getattr(router, name)).tobytes() == np.float32(fitted[name]).tobytes()


def malform(header):
    header["skills"][0]["selection"]["mean"] = "AAAA"
    header["router"]["skills_hash"] = hex64(skills_hash(header))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda h: h["skills"][0]["selection"].update(err_mean=0.5), "skills_hash mismatch"),
        (lambda h: h.pop("routing"), "router not calibrated"),
        (lambda h: h["skills"][0].update(status="quarantine"), "no routable skill"),
        (lambda h: h["skills"][0]["gate"].update(status="vacuous"), "no routable skill"),
        (lambda h: h["skills"][0].update(prompt_contract="other"), "not satisfied"),
        (malform, "malformed descriptor of parcels"),
    ],
)
def test_a_doubtful_router_fails_closed(taught, tmp_path, edit, reason):
    path = taught.copy_to(tmp_path)
    cmf.update_header(path, edit)
    [decision] = Lanes(path).decide([PARCEL])
    assert decision.skill is None
    assert reason in decision.reason


def test_run_prints_the_answer_and_the_route(taught, cli, tmp_path):
    outcome = cli("run", taught.path, "-p", PARCEL, "-n", 6)
    assert (outcome.code, outcome.out) == (0, "n\n")
    assert outcome.err.startswith("[parcels]")
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", [GENERAL, PARCEL])
    replies = cli(
        "run", taught.path, "--prompts-jsonl", prompts, "-n", 6, "--greedy", "--json"
    ).json
    assert [reply["target"] for reply in replies] == ["backbone", "parcels"]
    assert replies[1]["text"] == "n"
    assert cli("run", taught.path, "-p", "hi", "--route", "nope").code == 2


def test_a_lone_string_is_one_prompt(taught):
    assert [reply.text for reply in Lanes(taught.path).run(PARCEL, 6)] == ["n"]
