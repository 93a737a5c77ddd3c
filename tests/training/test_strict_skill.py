"""The example that teaches a skill in one scan, on the tiny model."""

from cmfjax.data import read_examples
from cmfjax.model import load
from cmfjax.training import Canary, Reason
from tests.support import tiny
from tools.examples import strict_skill

RECIPE = strict_skill.Recipe(
    longest=64, layers=2, rank=8, steps=60, batch_size=8, rate=5e-3, retention=-1.0, planted_step=30
)


def test_it_learns_refuses_the_planted_step_and_passes_the_gates(genome, lesson, tmp_path):
    config = tiny.teach_config(genome, lesson, tmp_path / "parcels.cmf")
    adapter, refusals = strict_skill.learn(config, RECIPE)

    model = load(genome, frame=strict_skill.FRAME)
    roster = strict_skill.make_roster(model, read_examples(config.examples), RECIPE)
    refusal = refusals[RECIPE.planted_step]
    assert (refusal.reason, refusal.canary) != (Reason.NONE, Canary.NONE)
    assert refusal.identity == roster.canaries[refusal.canary - 1, 24:].tobytes()
    assert refusal.selection_identity == roster.views[RECIPE.planted_step, 32:64].tobytes()
    assert strict_skill.gate(config, RECIPE, adapter)["status"] == "active"
