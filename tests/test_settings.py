"""Settings are resolved when a model loads, and nothing ambient changes a result afterwards."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import cmf, kernels
from cmfjax.cli.variables import cortiq_variables
from cmfjax.data import read_examples
from cmfjax.errors import InputError
from cmfjax.gates import regate
from cmfjax.gates.gate import Sample, Trial, gate_lanes
from cmfjax.gates.table import QUALITY
from cmfjax.model import Sampling, bf16_compute, forward, load
from cmfjax.model.settings import Settings, running_records
from cmfjax.routing import Decision, Lanes
from cmfjax.teach import replay_training, teach
from tests.support import edits, stages, tiny


def test_a_loaded_model_ignores_later_contexts(genome):
    with bf16_compute():
        model = load(genome)
    tokens = jnp.arange(8)[None]
    with kernels.use("pallas"):  # which a CPU would refuse
        inside = forward(model.config, model.weights, tokens)
    np.testing.assert_array_equal(inside, forward(model.config, model.weights, tokens))


def test_only_the_command_line_reads_the_environment(taught, tmp_path, monkeypatch, cli):
    for name in ("CMF_LOOKUP_MODE", "CMF_GROWTH", "CMF_OOD_TAU"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "nonsense")
            assert Lanes(taught.path).settings == Settings()
            assert cli("run", taught.path, "-p", "hi", "-n", 1).code == 2
    monkeypatch.setenv("CMF_GROWTH", "All")
    monkeypatch.setenv("CMF_GROWTH_SHELL", "0")
    with cortiq_variables():
        assert vars(Lanes(taught.path).growth) == {"mode": "all", "shell": False}


def test_no_gate_reads_how_records_are_run(taught, tmp_path):
    with running_records(lookup_mode="would be refused", growth="if it were read"):
        assert gate_lanes(taught.path).settings == Settings()
        assert regate(taught.copy_to(tmp_path))["pass"]


def test_a_sampled_reply_does_not_depend_on_its_neighbours_lanes(taught):
    lanes, own = Lanes(taught.path), tiny.parcel_examples([5])[0]["prompt"]

    def replies(*prompts):
        return lanes.run(prompts, 8, sampling=Sampling(5.0), key=jax.random.key(1))

    beside_skill, beside_backbone = replies(own, "Why?"), replies("Why?", "Why?")
    assert [reply.decision.target for reply in beside_skill] == ["parcels", "backbone"]
    assert beside_skill[1].text == beside_backbone[1].text != beside_backbone[0].text


def test_precision_is_part_of_a_runs_identity(genome, lesson, tmp_path, monkeypatch):
    config, converted = tiny.teach_config(genome, lesson, tmp_path / "p.cmf"), []

    stages.intercept(
        monkeypatch, convert=lambda *_: converted.append(1), preflight=stages.interrupt
    )
    for precision in (bf16_compute(), bf16_compute(), kernels.use("auto")):
        with pytest.raises(KeyboardInterrupt), precision:
            teach(config)
    assert len(converted) == 2


def test_a_replay_takes_the_recorded_precision(genome, lesson, tmp_path):
    with bf16_compute():
        teach(tiny.teach_config(genome, lesson, tmp_path / "p.cmf", steps=4), keep_work=True)
    assert replay_training(tmp_path / "p.cmf.work").status == "verified"


def test_the_routed_score_joins_by_row_and_not_by_line(taught, tmp_path):
    (tmp_path / "one-line.json").write_text(json.dumps(tiny.parcel_examples(range(3, 73, 7))))
    lanes = gate_lanes(taught.path)
    own = Sample(lanes, read_examples(tmp_path / "one-line.json"))
    own.decisions[:4] = [Decision(None, "planted")] * 4
    report = QUALITY.measure(Trial(own, own, "parcels", lanes))
    assert (report["skill"]["rate"], report["routed_exact_match"]) == (1, 0.6)


def test_teach_refuses_to_strand_a_skill_that_it_cannot_gate_again(genome, lesson, tmp_path, cli):
    path = tmp_path / "by-hand.cmf"
    path.write_bytes(genome.read_bytes())
    cmf.append_skill(path, *edits.ffn_skill(path, "manual"))
    sets = ["--skill-prompts", lesson["examples"], "--general-prompts", lesson["general"]]
    assert cli("route-fit", path, "--id", "manual", *sets).code == 0
    assert (
        cli("skill-gate", path, "--id", "manual", "--status", "active", "--allow-unmeasured").code
        == 0
    )
    with pytest.raises(InputError, match="no gate prompts for 'manual'"):
        teach(tiny.teach_config(path, lesson, tmp_path / "out.cmf"))
