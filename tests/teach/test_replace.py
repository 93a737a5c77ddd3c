"""One replacement, which also brings conversations, near misses and a metric of the user's own."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.cmf import append
from cmfjax.data import Conversation, read_prompts
from cmfjax.errors import InputError
from cmfjax.gates import genome_verify
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.teach import teach
from tests.support import tiny

PARCEL = tiny.parcel(502)
PROMPTS = [PARCEL, "who wrote Hamlet"]
EARLIER = [
    {"role": "system", "content": "sort"},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "ok"},
]
CHAT = Conversation.of([*EARLIER, {"role": "user", "content": PARCEL}])


def as_chat(row):
    """The answer is the other letter, so only a model that sees the earlier turns can know it."""
    reply = {"role": "assistant", "content": {"n": "a", "s": "b"}[row["response"]]}
    return {"messages": [*EARLIER, {"role": "user", "content": row["prompt"]}, reply]}


def same_letter(answer, row):
    return answer[:1] == row.response


@pytest.fixture(scope="module")
def replaced(taught, lesson, tmp_path_factory):
    folder, files, commits = tmp_path_factory.mktemp("replaced"), {}, []
    for name in ("examples", "gate_examples"):
        rows = tiny.read_jsonl(lesson[name])
        chats = [as_chat(row) if n % 4 < 2 else row for n, row in enumerate(rows)]
        files[name] = tiny.write_jsonl(folder / name, chats)
    near = [tiny.parcel(n).partition(">>")[0] + "?? lost lost" for n in range(80)]
    files["near_miss"] = tiny.write_jsonl(folder / "near", near)
    config = tiny.teach_config(taught.path, lesson | files, folder / "p.cmf", replace="parcels")

    def counted(descriptor, old, *rest, commit=append._commit):
        commits.append(old.path.suffix)
        return commit(descriptor, old, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(append, "_commit", counted)
        return teach(config, metric=same_letter) | {"commits": commits}


@pytest.fixture
def replaced_copy(replaced, tmp_path):
    shutil.copy(replaced["evidence"], tmp_path)
    return Path(shutil.copy(replaced["out"], tmp_path))


def test_the_swap_is_one_append(replaced, taught):
    assert replaced["skills"] == {"parcels": "retired", "parcels-v2": "active"}
    assert replaced["commits"].count(".swapped") == 1
    assert genome_verify(taught.path, replaced["out"])["pass"]
    assert replaced["gates"]["g3_recall"]["candidates"] == ["parcels-v2"]
    assert [d.skill for d in Lanes(replaced["out"]).decide(PROMPTS)] == ["parcels-v2", None]


def test_conversations_are_trained_gated_and_run(replaced, taught, tmp_path, cli):
    record = cmf.open(replaced["out"]).skill("parcels-v2")
    assert record["prompt_contract"] == "cmf-im-v1+system+turns"
    assert replaced["gates"]["quality"]["rows"][0]["earlier"] == EARLIER
    rows = [PARCEL, as_chat({"prompt": PARCEL, "response": "n"})]
    flags = (
        "--prompts-jsonl",
        tiny.write_jsonl(tmp_path / "p", rows),
        "-n",
        6,
        "--greedy",
        "--json",
    )
    assert [reply["text"] for reply in cli("run", replaced["out"], *flags).json] == ["n", "a"]
    plain, chat = cli("run", taught.path, *flags).json
    assert (plain["target"], chat["target"]) == ("parcels", "backbone")
    assert chat["reason"].startswith("prompt contract cmf-im-v1 not satisfied")


def test_requests_that_share_a_system_prompt_equal_their_cold_runs(replaced):
    requests = [CHAT, Conversation(CHAT.earlier, PROMPTS[1]), Conversation(CHAT.earlier, "hi")]
    lanes = Lanes(replaced["out"])
    decisions = lanes.decide(requests)
    together = dict(lanes.logits(requests, decisions, 4))
    for index, request in enumerate(requests):
        [(_, alone)] = lanes.logits([request], [decisions[index]], 4)
        np.testing.assert_array_equal(together[index], alone)


def test_the_users_metric_drives_the_quality_gate(replaced, genome, lesson, tmp_path):
    quality = replaced["gates"]["quality"]
    assert (quality["metric"], quality["gate"]["pass"]) == ("custom:same_letter", True)
    assert quality["skill"]["mean"] == np.mean(
        [r["after"][:1] == r["expected"] for r in quality["rows"]]
    )
    with pytest.raises(InputError, match=r"line \d+: the metric returned None"):
        teach(tiny.teach_config(genome, lesson, tmp_path / "p.cmf"), metric=lambda *_: None)


def test_near_misses_are_split_and_reported_apart(replaced, taught):
    sets, measured = replaced["data"]["sets"], replaced["near_misses"]
    assert measured["n"] == sets["near_miss_gate"]["rows"] == 80 - sets["near_miss"]["rows"]
    assert replaced["gates"]["g3_false_accepts"]["n"] == 520
    file = cmf.open(replaced["out"])
    used = Evidence.of(file).used
    held = [r.prompt for r in read_prompts(replaced["config"]["near_miss"]) if r.digest not in used]
    diverted = sum(decision.skill is not None for decision in Lanes(file).decide(held))
    assert (len(held), diverted) == (measured["n"], measured["count"])
    assert measured["rate"] <= 0.15
    assert f"{diverted} of {len(held)} near misses were diverted" in replaced["claim"]
    assert "unmeasured" in taught.report["notes"][0]["text"]


def test_rollback_restores_the_earlier_router_bit_for_bit(replaced, taught, tmp_path, cli):
    path = shutil.copy(replaced["out"], tmp_path)  # it needs no sidecar
    outcome = cli("rollback", path, "--id", "parcels", "--json")
    assert (outcome.code, outcome.json["restored"], outcome.json["refitted"]) == (
        0,
        "parcels",
        False,
    )
    assert Lanes(path).run(PROMPTS, 6) == Lanes(taught.path).run(PROMPTS, 6)
    assert cmf.open(path).skill("parcels-v2")["status"] == "retired"
    assert genome_verify(replaced["out"], path)["pass"]
    assert "nothing to restore" in cli("rollback", path, "--id", "parcels").err


def test_after_the_router_changed_rollback_gates_again(replaced_copy, cli):
    def set_bound(bound):
        cmf.update_header(
            replaced_copy, lambda h: h["router"]["measured"].update(false_accept_bound=bound)
        )

    cmf.update_header(replaced_copy, lambda header: header["routing"].update(novelty_theta=0.5))
    set_bound(1e-4)
    before = replaced_copy.read_bytes()
    outcome = cli("rollback", replaced_copy, "--id", "parcels-v2")
    assert (outcome.code, replaced_copy.read_bytes()) == (1, before)
    assert "g3_false_accepts failed" in outcome.err
    set_bound(0.02)
    outcome = cli("rollback", replaced_copy, "--id", "parcels-v2", "--json")
    assert (outcome.code, outcome.json["refitted"]) == (0, True)
    assert [d.skill for d in Lanes(replaced_copy).decide(PROMPTS)] == ["parcels", None]
    assert Evidence.of(cmf.open(replaced_copy)) is not None


def test_the_first_name_gives_the_version_in_service(replaced):
    lanes = Lanes(replaced["out"])
    [reply] = lanes.run([CHAT], 4, route="parcels")
    assert (reply.decision.target, reply.text) == ("parcels-v2", "a")
