import pytest

from cmfjax.routing import Lanes
from tests.support import legacy


@pytest.mark.parametrize("metric", ["mse", "mse_unit"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_nearest_v1_skill_wins_unless_the_prompt_is_novel(genome, tmp_path, metric, calibrated):
    path = legacy.write_model(genome, tmp_path / "v1.cmf", metric, calibrated)
    assert [decision.skill for decision in Lanes(path).decide(legacy.PROMPTS)] == ["a", "b", None]
