import copy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.errors import InputError
from cmfjax.routing import Decision, Lanes
from cmfjax.teach import teach
from cmfjax.teach.stages.activation import activate
from tests.support import tiny

PROMPTS = [tiny.parcel(502), "who wrote Hamlet", tiny.weather(999)]


def second_skill(base, lesson, folder):
    sets = {"examples": range(0, 600, 3), "gate_examples": range(1, 120, 3)}
    files = {
        name: tiny.write_jsonl(folder / name, tiny.weather_examples(n)) for name, n in sets.items()
    }
    return tiny.teach_config(
        base, {"general": lesson["general"]} | files, folder / "two.cmf", id="weather"
    )


@pytest.fixture(scope="module")
def two(taught, lesson, tmp_path_factory):
    config = second_skill(taught.path, lesson, tmp_path_factory.mktemp("two"))
    return config.out, teach(config)


def test_a_second_skill_regates_the_first_and_changes_none_of_its_bits(taught, two):
    path, report = two
    assert report["skills"] == {"parcels": "active", "weather": "active"}
    assert report["earlier_skills"]["parcels"]["n"] == 40
    assert report["gates"]["g3_false_accepts"]["n"] == 520
    earlier = taught.path.read_bytes()
    assert path.read_bytes()[128 : len(earlier)] == earlier[128:]
    replies = Lanes(path).run(PROMPTS, 6)
    assert [(r.decision.skill, r.text) for r in replies[::2]] == [
        ("parcels", "n"),
        ("weather", "c"),
    ]
    assert replies == [Lanes(path).run([prompt], 6)[0] for prompt in PROMPTS]
    before, after = (
        dict(Lanes(p).logits(PROMPTS, [Decision("parcels", "")] * 3, 4))
        for p in (taught.path, path)
    )
    np.testing.assert_equal(before, after)


def test_a_skill_that_costs_an_earlier_one_its_recall_is_not_activated(two, tmp_path):
    path, measured = shutil.copy(two[0], tmp_path), copy.deepcopy(two[1])
    measured["earlier_skills"]["parcels"]["gate"]["pass"] = False
    run = SimpleNamespace(id="weather", replace=None)
    outcome = activate(SimpleNamespace(candidate=path, finished=path, run=run), measured)
    assert outcome["status"] == outcome["skills"]["weather"] == "quarantine"


def test_an_unused_skill_is_never_read(two, monkeypatch):
    read, raw = [], cmf.CmfFile.raw
    monkeypatch.setattr(cmf.CmfFile, "raw", lambda file, name: read.append(name) or raw(file, name))
    Lanes(two[0]).run(PROMPTS[:2], 6)
    assert {name.split(".")[1] for name in read if name.startswith("skill.")} == {"parcels"}


def test_retiring_one_skill_and_regating_the_other(two, tmp_path, cli):
    shutil.copy(two[1]["evidence"], tmp_path)
    path = shutil.copy(two[0], tmp_path)
    cli("skill-gate", path, "--id", "parcels", "--status", "retired")
    assert [d.skill for d in Lanes(path).decide(PROMPTS)] == [None] * 3
    outcome = cli("regate", path)
    assert (outcome.code, outcome.json["refitted"], list(outcome.json["skills"])) == (
        0,
        True,
        ["weather"],
    )
    assert Lanes(path).decide(PROMPTS)[2].skill == "weather"
    assert [s["status"] for s in cli("info", path, "--json").json["skills"]] == [
        "retired",
        "active",
    ]
    cmf.update_header(path, lambda header: header["routing"].update(novelty_theta=0.0))
    assert cli("regate", path).code == 1
    assert cmf.open(path).skill("weather")["status"] == "quarantine"


def test_a_second_skill_needs_the_sidecar(taught, lesson, tmp_path):
    with pytest.raises(InputError, match=r"put \*\..*evidence.npz beside it"):
        teach(second_skill(shutil.copy(taught.path, tmp_path), lesson, tmp_path))
