"""A gate and a kind of record each take one definition and one table entry."""

import pytest

from cmfjax import cmf
from cmfjax.cmf.kinds import KINDS
from cmfjax.cmf.kinds.kind import PROOF, Kind, Overlay, require
from cmfjax.data import Row
from cmfjax.errors import FormatError
from cmfjax.gates import GateError, audit, skill_gate
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.gates.gate import Gate, Sample, Trial, gate_lanes
from cmfjax.gates.table import GATES, required

NORM = "model.norm.weight"


def check_toy(contents, skill, tensors, earlier):
    require(list(tensors) == [NORM], "it must own the last norm alone")


def overlay_toy(skill, tensors):
    return Overlay({NORM: f"skill.{skill['id']}.{NORM}"})


TOY = Kind("toy", "toy", check_toy, (*PROOF, "positive"), overlay_toy)


class Positive(Gate):
    name, title, command = "positive", "Positive norm", "none"

    def measure(self, trial):
        lowest = float(trial.candidate.lane(trial.skill).weights.final_norm.min())
        measured = {"status": "measured", "fingerprint": fingerprint(trial.candidate.file)}
        return measured | {"lowest_norm": lowest, "pass": lowest > 0}

    def wrote(self, report):
        return "lowest_norm" in report

    def describe(self, report):
        return f"the lowest is {report['lowest_norm']:.0f}"

    def advise(self, report):
        return "Raise it."


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(KINDS, TOY.name, TOY)
    monkeypatch.setitem(GATES, Positive.name, Positive())


def append_toy(path, value, name=NORM):
    file = cmf.open(path)
    tensor = cmf.Tensor(f"skill.mine.{name}", "f32", file.dequantize(NORM) * 0 + value)
    cmf.append_skill(path, TOY.new_record(file.header, "mine", None, toy={"v": 1}), [tensor])


def reports_of(genome, path):
    prompts = Sample(gate_lanes(path), [Row("Hello"), Row("Why?")])
    trial = Trial(prompts, prompts, "mine", gate_lanes(genome))
    return [gate.measure(trial) for gate in required(cmf.open(path).skill("mine"))]


def test_a_toy_record_is_gated_activated_and_audited(genome, genome_copy, lesson):
    append_toy(genome_copy, 2)
    reports = reports_of(genome, genome_copy)
    with pytest.raises(GateError, match="positive is missing"):
        skill_gate(genome_copy, "mine", reports[:2], "active")
    assert skill_gate(genome_copy, "mine", reports, "active")["status_to"] == "active"
    audited = audit(genome_copy, genome, lesson["gate_examples"], {"mine": lesson["examples"]})
    assert (audited["pass"], audited["checks"][-1]["summary"]) == (True, "the lowest is 2")


def test_the_toy_gate_stops_a_bad_record(genome, genome_copy):
    append_toy(genome_copy, -1)
    with pytest.raises(GateError, match="positive failed"):
        skill_gate(genome_copy, "mine", reports_of(genome, genome_copy), "active")


def test_the_toy_kinds_own_rules_guard_the_file(genome_copy):
    with pytest.raises(FormatError, match="the last norm alone"):
        append_toy(genome_copy, 1, "other")
