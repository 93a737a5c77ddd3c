from pathlib import Path

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from tests.support import adapters, tiny

PROMPTS = [tiny.parcel(502), "who wrote Hamlet", tiny.parcel(503)]


def skill_as_adapter(taught, folder, strength):
    """The taught FFN as a full-rank update, and a slight one to every layer's attention."""
    file, prefix = cmf.open(taught.path), "skill.parcels."
    factors = adapters.random_factors(dict.fromkeys(adapters.EVERY_QUERY, 4), 0.02)
    for name in (name.removeprefix(prefix) for name in file.tensors if name.startswith(prefix)):
        left, values, right = np.linalg.svd(
            file.dequantize(prefix + name) - file.dequantize(name), full_matrices=False
        )
        factors[name.removesuffix(".weight")] = (right, strength * left * values)
    ranks = {r"mlp\..*": tiny.HIDDEN}
    return adapters.write(folder, factors, rank_pattern=ranks, alpha_pattern=ranks)


@pytest.mark.parametrize("encoder", [None, "none"])
def test_an_adapter_is_gated_and_routed_without_training(genome, lesson, taught, tmp_path, encoder):
    folder = skill_as_adapter(taught, tmp_path / "adapter", 1)
    report = teach(
        tiny.teach_config(genome, lesson, tmp_path / "p.cmf", adapter=folder, encoder=encoder)
    )
    assert (report["status"], report["training"]) == ("active", None)
    assert list(report["seconds"]) == ["convert", "preflight", "adopt", "fit", "gate", "activate"]
    lanes = Lanes(tmp_path / "p.cmf")
    replies = lanes.run(PROMPTS, 6)
    assert [(r.decision.skill, r.text) for r in replies[::2]] == [
        ("parcels", "n"),
        ("parcels", "s"),
    ]
    assert replies[1].text == Lanes(genome).run(PROMPTS[1:2], 6)[0].text
    assert ("encoder" in lanes.file.header) == (encoder is None)
    if encoder == "none":
        # The adapter changes layer 0, yet φ is that of the same backbone with no adapter.
        np.testing.assert_array_equal(lanes.phi(PROMPTS), Lanes(taught.path).phi(PROMPTS))
    assert "rank 4, 64 on 6 matrices" in Path(report["reports"][0]).read_text("utf-8")


@pytest.fixture(scope="module")
def failed(taught, lesson, tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    useless = skill_as_adapter(taught, folder / "adapter", 0)
    changes = {"adapter": useless, "replace": "parcels"}
    return teach(tiny.teach_config(taught.path, lesson, folder / "p.cmf", **changes))


def test_a_failed_replacement_leaves_routing_exactly_as_it_was(failed, taught, lesson):
    assert failed["skills"] == {"parcels": "active", "parcels-v2": "quarantine"}
    before, after = cmf.open(taught.path), cmf.open(failed["out"])
    assert after.skill("parcels") == before.skill("parcels")
    assert Path(failed["evidence"]).name == Path(taught.report["evidence"]).name
    prompts = PROMPTS + [row["prompt"] for row in tiny.read_jsonl(lesson["gate_examples"])]
    assert Lanes(after).decide(prompts) == Lanes(before).decide(prompts)


def test_the_examples_that_got_worse_are_listed(failed, taught):
    right = [r for r in taught.report["gates"]["quality"]["rows"] if r["after"] == r["expected"]]
    worse = failed["replacement"]["worse"]
    assert sorted((r["line"], r["before"]) for r in worse) == [
        (r["line"], r["after"]) for r in right
    ]
    page = Path(failed["reports"][0]).read_text("utf-8")
    assert f"Examples that got worse: {len(right)}" in page
    assert "parcels routes exactly as before" in page
    assert tiny.parcel(7).encode() not in Path(failed["out"]).read_bytes()


def test_each_use_of_a_gate_set_is_counted(failed, taught, lesson, cli):
    for report, uses in ((taught.report, 1), (failed, 2)):
        counts = {name: use["uses"] for name, use in report["gate_uses"].items()}
        assert counts == {"general_gate": uses, "gate": uses}
    assert "Gate reuse" in [note["topic"] for note in failed["notes"]]
    flags = ("--prompts-jsonl", lesson["gate_examples"], "--expect", "parcels", "--json")
    assert len(cli("route-eval", taught.path, *flags).json["judged_candidates"]) == 1
    assert len(cli("route-eval", failed["out"], *flags).json["judged_candidates"]) == 3
