"""G2 against faults planted in the engine, which both of its sides then run."""

import numpy as np
import pytest

from cmfjax.data import Row
from cmfjax.engine import lanes as engine_lanes
from cmfjax.engine import pages, scheduler
from cmfjax.gates.checks import identity
from cmfjax.gates.gate import Sample, Trial, gate_lanes
from cmfjax.gates.table import G2
from tests.support import tiny


@pytest.fixture
def g2(genome, adapted, monkeypatch, long_prompts):
    monkeypatch.setattr(identity, "LONG_PROMPTS", long_prompts)

    def run(candidate=adapted, count=24):
        lanes = gate_lanes(candidate, include_quarantine=True)
        # These skills have no router, so every prompt stays with the backbone.
        served = {name: lanes.lane(name) for name in (None, *lanes.file.skills)}
        monkeypatch.setattr(lanes, "in_service", lambda: served)
        rows = [Row(text) for text in tiny.short_general_prompts()[:count]]
        return G2.run(Trial(Sample(lanes, rows), Sample(lanes, []), "a", gate_lanes(genome)))

    return run


def plant_in_steps(monkeypatch, fault):
    def faulty(plan, *rest, lay_out=engine_lanes.lay_out):
        step = lay_out(plan, *rest)
        fault(plan, step)
        return step

    monkeypatch.setattr(engine_lanes, "lay_out", faulty)


def test_a_sound_engine_passes_at_both_default_rows_and_beside_skills(g2, monkeypatch):
    mixed = []
    plant_in_steps(
        monkeypatch, lambda plan, step: mixed.append({*step.slots[step.walk.owners >= 0]})
    )
    result = g2(count=140)
    assert result.passed
    assert result.report["long"] == {"prompts": 128, "tokens": 32}
    assert [run["forward_path"]["rows"] for run in (result.report, result.report["single"])] == [
        16,
        1,
    ]
    assert {-1, 0, 1, 2} in mixed


def test_a_leak_between_adapter_slots_fails(g2, monkeypatch):
    def take_the_neighbours_slot(plan, step):
        if plan.decodes:
            step.slots[1:] = np.maximum(step.slots[1:], step.slots[:-1])

    plant_in_steps(monkeypatch, take_the_neighbours_slot)
    result = g2()
    assert not result.passed
    assert "depend on its neighbours" in result.evidence


def test_pages_that_are_shared_across_lanes_fail(g2, monkeypatch):
    monkeypatch.setattr(scheduler, "prefix_names", lambda _, *rest: pages.prefix_names(None, *rest))
    assert not g2().passed


def test_a_leak_between_pages_fails_late_in_a_reply_and_with_no_skill(g2, genome, monkeypatch):
    def read_the_neighbours_page(plan, step):
        for row, span in enumerate(plan.spans):
            if plan.decodes and row and span.start > len(span.entry.ids) + 16:
                step.walk.pages[row, 0, 2] = step.walk.pages[row - 1, 0, 2]

    plant_in_steps(monkeypatch, read_the_neighbours_page)
    assert not g2(genome).passed
