import pytest

from cmfjax import cmf
from cmfjax.data import Row, read_examples
from cmfjax.gates import quality_eval
from cmfjax.gates.checks.quality import choose_metric
from cmfjax.model.inspect.scoring import agreement
from cmfjax.routing import Lanes
from tests.support import edits


@pytest.mark.parametrize("metric", ["exact_match", "loss"])
def test_a_trained_skill_passes_and_a_copy_of_the_backbone_fails(
    taught, lesson, genome_copy, metric
):
    rows = read_examples(lesson["gate_examples"])
    assert quality_eval(Lanes(taught.path), rows, "parcels", metric=metric)["gate"]["pass"]
    cmf.append_skill(genome_copy, *edits.ffn_skill(genome_copy, factor=1.0))
    report = quality_eval(Lanes(genome_copy), rows, "extra", metric=metric)
    assert report["skill"] == report["backbone"]
    assert not report["gate"]["pass"]


def test_a_few_wins_could_be_chance(taught, lesson):
    report = quality_eval(Lanes(taught.path), read_examples(lesson["gate_examples"])[:5], "parcels")
    assert (report["gained"], report["gate"]["pass"]) == (5, False)


def test_training_examples_are_refused(taught, lesson, cli):
    outcome = cli("quality-eval", taught.path, "--id", "parcels", "--examples", lesson["examples"])
    assert outcome.code == 2
    assert "was used in training" in outcome.err


def test_the_metric_follows_the_kind_of_response():
    assert choose_metric([Row("", f"place=town {n}") for n in range(9)]) == "exact_match"
    assert choose_metric([Row("", "Yes, it is.")] * 9) == "exact_match"
    assert choose_metric([Row("", f"Take the {n} bus and walk.") for n in range(9)]) == "loss"


def test_agreement_is_whole_only_for_the_backbone_itself(taught):
    lanes = Lanes(taught.path)
    prompts = [lanes.frame.encode_prompt(f"why {n}") for n in range(9)]
    assert agreement(lanes.lane(), lanes.lane(), prompts, 6)["rate"] == 1
    assert agreement(lanes.lane(), lanes.lane("parcels"), prompts, 6)["rate"] < 1
