"""Routers that are fitted on other ways of typing, which never count as trials."""

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.data import Row, builtin, read_examples
from cmfjax.data.variants import SLICES, fitting_variants, vary
from cmfjax.routing import Lanes
from cmfjax.routing.decision import Router, decide_all
from cmfjax.routing.evidence import BESIDES_CLASS, Evidence
from cmfjax.routing.fitting.samples import in_territory
from cmfjax.routing.fitting.search import Extras, Fixed, search
from cmfjax.routing.fitting.thresholds import Goal
from cmfjax.teach import teach
from cmfjax.teach.preflight.topics import overlapping_topics
from tests.support import tiny

CARD = Row("Why hasn't my replacement card arrived yet?")


def test_each_slice_retypes_a_prompt_and_measuring_uses_other_phrases():
    typed = {name: vary(CARD, name, for_fitting=True) for name in SLICES}
    assert typed["capitals"] == "WHY HASN'T MY REPLACEMENT CARD ARRIVED YET?"
    assert typed["no punctuation"] == "why hasnt my replacement card arrived yet"
    assert typed["keywords alone"] == "hasn't replacement card arrived"
    words = zip(typed["two typos"].split(), CARD.prompt.split(), strict=True)
    assert sum(a != b for a, b in words) == 2
    for name in ("greeting and signature", "inside an e-mail"):
        assert CARD.prompt in typed[name] != vary(CARD, name, for_fitting=False)


def test_a_new_example_leaves_the_other_variants_as_they_were():
    rows = read_examples(builtin.BICYCLE)
    before, after = fitting_variants(rows[1:], 200), fitting_variants(rows, 200)
    assert len(set(before) - set(after)) <= 1 < len(before)


def cluster(rng, count, *axes):
    phi = np.eye(16)[list(axes)].sum(0) + 0.12 * rng.normal(size=(count, 16))
    return (phi / np.linalg.norm(phi, axis=1, keepdims=True)).astype(np.float32)


def test_variants_move_the_boundary_but_are_no_trials():
    def recall(fit):
        limits = fit.margin, fit.temperature, fit.novelty_theta
        router = Router.build(fit.descriptors, [False, True], *limits)
        return (decide_all(router, cluster(rng, 200, 1, 5, 5)).target == 1).mean()

    rng = np.random.default_rng(0)
    samples = {0: [np.vstack([cluster(rng, 300, 0), cluster(rng, 300, 5)]), cluster(rng, 200, 1)]}
    extras = Extras({0: cluster(rng, 100, 1, 5, 5)}, np.ones(100, int), 600 + np.arange(100))
    plain, widened = (
        search(samples, Goal(), Fixed()),
        search(samples, Goal(), Fixed(), extras=extras),
    )
    assert recall(plain) < 0.5 < 0.95 < recall(widened)
    assert len(widened.labels) == len(widened.held_out.target) == 800


def test_stored_general_prompts_inside_a_new_skill_are_found():
    rng = np.random.default_rng(0)
    stored = np.vstack([cluster(rng, 100, 0), cluster(rng, 20, 1)])
    found = in_territory(stored, cluster(rng, 150, 1), cluster(rng, 50, 2))
    assert not found[:100].any()
    assert found[100:].mean() > 0.8


@pytest.mark.parametrize(("name", "topics"), [("calls", ["dining", "music"]), ("banking", [])])
def test_overlapping_topics_are_named_from_training_prompts(shared, name, topics):
    own = read_examples(shared / "prompts" / f"{name}.train.jsonl")
    assert overlapping_topics(own, builtin.general_splits()["calibration"]) == topics


def test_teach_reports_each_slice_and_keeps_gate_prompts_out_of_the_extras(
    genome, lesson, tmp_path
):
    changes = {"method": "labels", "steps": None, "router_variants": True}
    report = teach(tiny.teach_config(genome, lesson, tmp_path / "p.cmf", **changes))
    assert report["status"] == "active"
    assert list(report["slices"]) == list(SLICES)
    assert report["slices"]["two typos"]["rate"] >= 0.85
    assert report["router"]["measured"]["n_general"] == 300
    evidence = Evidence.of(cmf.open(report["out"]))
    gate = {Row(row["prompt"]).digest for row in tiny.read_jsonl(lesson["general_gate"])}
    besides = evidence.classes[BESIDES_CLASS].phi_digests
    assert len(besides) > len(builtin.chit_chat())
    assert gate.isdisjoint(besides)
    decisions = Lanes(report["out"]).decide(["HELLO!!", "ok thanks"])
    assert [decision.skill for decision in decisions] == [None, None]
