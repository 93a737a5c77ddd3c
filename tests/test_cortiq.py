"""Files cross between cmfjax and the real cortiq, 0.8.54 or newer, in both directions."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.data import read_prompts
from cmfjax.engine.scoring import perplexity
from cmfjax.gates import dump_logits, genome_verify, logits_compare, rollback, route_eval
from cmfjax.gates.dumps import index_records
from cmfjax.model import convert, load
from cmfjax.model.hf.checkpoint import _download
from cmfjax.routing import Lanes
from cmfjax.skills.lora.adapter import Adapter, append_adapter
from cmfjax.teach import teach
from tests.support import adapters, legacy, peers, resonance, tables, tiny

pytestmark = pytest.mark.cortiq
PROMPTS = ["who wrote Hamlet", tiny.parcel(502), "hi"]


@pytest.fixture(scope="session")
def cortiq():
    program = os.environ.get("CORTIQ") or shutil.which("cortiq")
    peers.require(program, "cortiq is not installed; run `make test-peers`")

    def run(*args, **variables):
        # Without CMF_SDOT=0 its quantised kernels round activations to 8 bits.
        environment = os.environ | {"CMF_GPU": "0", "CMF_SDOT": "0"} | variables
        finished = subprocess.run(
            [program, *map(str, args)], capture_output=True, text=True, env=environment
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    assert tuple(map(int, run("--version").split()[1].split("."))) >= (0, 8, 54)
    return run


def both_dumps(cortiq, model, prompts, folder):
    cortiq(
        "dump-logits", model, "--prompts-jsonl", prompts, "--tokens", 4, "--out", folder / "theirs"
    )
    dump_logits(model, prompts, folder / "ours", tokens=4)
    return logits_compare(folder / "theirs", folder / "ours")


def test_it_verifies_our_taught_file(cortiq, genome, taught):
    cortiq("verify", taught.path)
    theirs, ours = (
        json.loads(cortiq("genome-verify", genome, taught.path)),
        genome_verify(genome, taught.path),
    )
    assert theirs["pass"]
    assert theirs == {key: ours[key] for key in theirs}


def test_its_skill_gate_appends_to_our_file(cortiq, genome, taught, tmp_path):
    path = taught.copy_to(tmp_path)
    (tmp_path / "gate.json").write_text(json.dumps(taught.report["gates"]["g3_false_accepts"]))
    cortiq(
        "skill-gate",
        path,
        "--id",
        "parcels",
        "--gate",
        tmp_path / "gate.json",
        "--status",
        "active",
    )
    file = cmf.open(path)
    assert len(file.header["lineage"]) == len(cmf.open(taught.path).header["lineage"]) + 1
    assert cmf.verify(file) == []
    assert genome_verify(genome, path)["pass"]
    assert [reply.decision.skill for reply in Lanes(file).run(PROMPTS, 4)] == [
        None,
        "parcels",
        None,
    ]
    cmf.update_header(path, lambda header: header["skills"][0].update(status="retired"))
    cortiq("verify", path)


@pytest.mark.parametrize(
    ("name", "expect"), [("general_gate", "backbone"), ("gate_examples", "parcels")]
)
def test_its_router_decides_as_ours_does(cortiq, taught, lesson, name, expect):
    theirs = json.loads(
        cortiq(
            "route-eval", taught.path, "--prompts-jsonl", lesson[name], "--expect", expect, "--json"
        )
    )
    ours = route_eval(Lanes(taught.path), read_prompts(lesson[name]), expect)
    assert theirs.keys() <= ours.keys()
    assert theirs["rows"][0].keys() <= ours["rows"][0].keys()
    pairs = list(zip(theirs["rows"], ours["rows"], strict=True))
    assert np.mean([a["target"] == b["target"] for a, b in pairs]) >= 0.995
    for key in ("e_base", "e_skill", "novelty"):
        assert np.median([abs(a[key] - b[key]) for a, b in pairs]) < 1e-4


def test_it_runs_our_skill_and_each_side_reads_the_others_dumps(cortiq, taught, tmp_path):
    ours = both_dumps(
        cortiq, taught.path, tiny.write_jsonl(tmp_path / "p.jsonl", PROMPTS), tmp_path
    )
    theirs = json.loads(cortiq("logits-compare", tmp_path / "theirs", tmp_path / "ours"))
    assert (ours["matched"], ours["per_route_b"]["1"]["n"]) == (3, 1)
    assert ours["max_abs_diff"] < 1e-3
    assert ours["max_abs_diff"] == pytest.approx(theirs["max_abs_diff"])
    exact = [key for key in theirs if "max_abs" not in key and key != "per_route_b"]
    assert {key: ours[key] for key in exact} == {key: theirs[key] for key in exact}


@pytest.mark.parametrize("family", peers.FAMILIES)
def test_it_runs_and_appends_to_every_family_that_we_convert(cortiq, shared, tmp_path, family):
    path = tmp_path / "m.cmf"
    convert(shared / "hf" / family, path, "f32")
    assert both_dumps(cortiq, path, shared / "hf/prompts.jsonl", tmp_path)["max_abs_diff"] < 1e-2
    tiny.write_jsonl(tmp_path / "table.jsonl", [{"keys": ["a key"], "en": {"card": "A card."}}])
    cortiq(
        "lookup-build",
        path,
        "--entries",
        tmp_path / "table.jsonl",
        "--id",
        "t",
        "--out",
        tmp_path / "t.cmf",
    )
    assert genome_verify(path, tmp_path / "t.cmf")["pass"]


def test_it_opens_and_extends_a_model_with_unrotated_layers(cortiq, tmp_path):
    changes = {"model_type": "smollm3", "no_rope_layer_interval": 2}
    convert(tiny.write_checkpoint(tmp_path / "hf", tiny.CONFIG | changes), tmp_path / "m.cmf")
    table = tiny.write_jsonl(tmp_path / "t.jsonl", [{"keys": ["a key"], "en": {"card": "A card."}}])
    cortiq(
        "lookup-build",
        tmp_path / "m.cmf",
        "--entries",
        table,
        "--id",
        "t",
        "--out",
        tmp_path / "t.cmf",
    )
    assert load(tmp_path / "t.cmf").config.kinds[1].rotates is False


@pytest.mark.parametrize("family", [name for name in peers.FAMILIES if name != "llama-rope-llama3"])
def test_we_run_every_family_that_it_converts(cortiq, shared, tmp_path, family):
    folder = shutil.copytree(shared / "hf" / family, tmp_path / "hf", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    # Its converter needs these two in the spelling of transformers 4.
    config |= {"qwen3-moe": {"num_experts": 4}, "gemma3": {"sliding_window_pattern": 2}}.get(
        family, {}
    )
    (folder / "config.json").write_text(json.dumps(config))
    cortiq("convert", "--model", folder, "--quant", "f16", "--output", tmp_path / "m.cmf")
    assert (
        both_dumps(cortiq, tmp_path / "m.cmf", shared / "hf/prompts.jsonl", tmp_path)[
            "max_abs_diff"
        ]
        < 1e-2
    )


def assert_decoded_alike(cortiq, path, folder):
    file = cmf.open(path)
    for name in (
        "model.embed_tokens.weight",
        "model.layers.0.mlp.down_proj.weight",
        "model.layers.0.mlp.up_proj.weight",
    ):
        cortiq("dequant", path, "--name", name, "--out", folder / "values")
        np.testing.assert_allclose(
            file.dequantize(name).ravel(),
            np.fromfile(folder / "values", "<f4"),
            rtol=1e-5,
            atol=1e-7,
        )


@pytest.mark.parametrize(
    "quant",
    ["q8", "q8_2f", "q4", "q4t", "q4tp", "q2tp", "vbit", "q1", "q1s", "q1t", "mxfp4", "blr"],
)
def test_we_decode_and_run_its_quantised_files(cortiq, checkpoint, tmp_path, quant):
    options = ["--blr-method", "dual-svid", "--bpw", 2] if quant == "blr" else []
    cortiq(
        "convert", "--model", checkpoint, "--quant", quant, *options, "--output", tmp_path / "m.cmf"
    )
    assert_decoded_alike(cortiq, tmp_path / "m.cmf", tmp_path)
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", PROMPTS[:1])
    assert both_dumps(cortiq, tmp_path / "m.cmf", prompts, tmp_path)["max_abs_diff"] < 1e-2


@pytest.mark.parametrize("quant", ["f16", "bf16", "q8", "q8_2f", "q4", "q4t", "q4tp"])
def test_it_decodes_and_runs_our_quantised_files(cortiq, checkpoint, tmp_path, quant):
    convert(checkpoint, tmp_path / "m.cmf", quant)
    cortiq("verify", tmp_path / "m.cmf")
    assert_decoded_alike(cortiq, tmp_path / "m.cmf", tmp_path)
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", PROMPTS[:1])
    assert both_dumps(cortiq, tmp_path / "m.cmf", prompts, tmp_path)["max_abs_diff"] < 1e-2


def test_perplexity_agrees(cortiq, genome, tmp_path):
    (tmp_path / "t.txt").write_text(text := "the sky is blue and the river is long " * 8)
    said = cortiq("ppl", genome, "--file", tmp_path / "t.txt", "--tokens", 40)
    assert float(said.partition("PPL = ")[2].split()[0]) == pytest.approx(
        perplexity(load(genome), text, 40)["ppl"], rel=1e-3
    )


def test_a_file_that_it_converted_can_be_taught(cortiq, checkpoint, lesson, tmp_path):
    cortiq("convert", "--model", checkpoint, "--quant", "q8", "--output", tmp_path / "m.cmf")
    assert (
        teach(tiny.teach_config(tmp_path / "m.cmf", lesson, tmp_path / "p.cmf"))["status"]
        == "active"
    )
    assert json.loads(cortiq("genome-verify", tmp_path / "m.cmf", tmp_path / "p.cmf"))["pass"]


@pytest.mark.hub
def test_smollm2_as_it_converts_it(cortiq, tmp_path):
    folder = _download(peers.SMOLLM2)
    cortiq("convert", "--model", folder, "--quant", "q8", "--output", tmp_path / "m.cmf")
    prompts = tiny.write_jsonl(
        tmp_path / "p.jsonl", ["Name a river in Europe", "Why is the sky blue"]
    )
    assert both_dumps(cortiq, tmp_path / "m.cmf", prompts, tmp_path)["max_abs_diff"] < 1e-2


def test_it_gives_the_same_answers_from_our_table(cortiq, genome, tmp_path):
    path = tables.build_routed(genome, tmp_path)
    messages = [
        "Tell me of the Balsam Fir",
        "What family is that tree (Abies balsamea)?",
        "Семейство пихты бальзамической?",
        "Что такое fragaria?",
        "are wild strawberries toxic",
    ]
    for message, ours in zip(messages, Lanes(path).run(messages, 4, route="plants"), strict=True):
        said = cortiq("run", path, "-p", message, "--skill", "plants", "--greedy", "-n", 4)
        assert ours.text in said.splitlines()


def test_it_counts_key_first_as_we_do(cortiq, genome, tmp_path):
    path = tables.build_routed(genome, tmp_path, "key_first")
    prompts = tiny.write_jsonl(
        tmp_path / "p.jsonl", [*tiny.short_general_prompts()[:150], tables.asking("oak")]
    )
    theirs = json.loads(
        cortiq(
            "route-eval",
            path,
            "--prompts-jsonl",
            prompts,
            "--expect",
            "backbone",
            "--include-quarantine",
            "--json",
        )
    )
    ours = route_eval(Lanes(path, include_quarantine=True), read_prompts(prompts), "backbone")
    assert ours["decided_by_counts"].keys() == {"router", "key_first"}
    for key in (
        "errors",
        "route_counts",
        "decided_by_counts",
        "key_first_accepts",
        "key_first_records",
    ):
        assert ours[key] == theirs[key]


@pytest.mark.parametrize("calibrated", [False, True])
def test_its_legacy_router_decides_as_ours_does(cortiq, genome, tmp_path, calibrated):
    path = legacy.write_model(genome, tmp_path / "v1.cmf", "mse_unit", calibrated)
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", legacy.PROMPTS)
    theirs = json.loads(
        cortiq("route-eval", path, "--prompts-jsonl", prompts, "--expect", "a", "--json")
    )
    assert [row["target"] for row in theirs["rows"]] == [
        d.target for d in Lanes(path).decide(legacy.PROMPTS)
    ]


def test_it_runs_our_grown_experts(cortiq, genome, lesson, tmp_path, cli):
    path = resonance.write_model(genome, tmp_path / "moe.cmf")
    cli(
        "grow",
        path,
        "--id",
        "parcels",
        "--corpus",
        lesson["examples"],
        "--general",
        lesson["general"],
        "--steps",
        10,
        "--lr",
        0.01,
    )
    cli("skill-gate", path, "--id", "parcels", "--status", "active", "--allow-unmeasured")
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", PROMPTS)
    assert both_dumps(cortiq, path, prompts, tmp_path)["max_abs_diff"] < 1e-2
    command = ["growth-eval", path, "--prompts-jsonl", prompts, "--max-tokens", 4, "--json"]
    [theirs], [ours] = json.loads(cortiq(*command))["modes"], cli(*command).json["modes"]
    assert ours["hits"] > 0
    assert ours["no_hit_indices"] == theirs["no_hit_indices"]


@pytest.mark.parametrize("command", [("verify",), ("run", "-p", "hi", "-n", 1)])
def test_it_refuses_a_file_with_an_adapter(cortiq, genome_copy, tmp_path, command):
    cortiq(command[0], genome_copy, *command[1:])
    adapter = Adapter.read(adapters.write_random(tmp_path / "adapter"))
    append_adapter(genome_copy, "mine", adapter, "cmf-im-v1", {})
    with pytest.raises(AssertionError, match="lora"):
        cortiq(command[0], genome_copy, *command[1:])


def test_it_routes_to_a_replacement_and_back(cortiq, taught, lesson, tmp_path):
    path = tmp_path / "p.cmf"
    teach(tiny.teach_config(taught.path, lesson, path, replace="parcels"))

    def reaching(skill):
        flags = ("--prompts-jsonl", lesson["gate_examples"], "--expect", skill, "--json")
        return json.loads(cortiq("route-eval", path, *flags))["accepted"]

    assert reaching("parcels-v2") >= 36
    rollback(path, "parcels")
    missed = taught.report["gates"]["g3_recall"]["misrouted"]
    assert reaching("parcels") == len(tiny.read_jsonl(lesson["gate_examples"])) - len(missed)


def test_it_runs_the_backbone_in_place_of_a_conversational_skill(cortiq, taught, tmp_path):
    path, prompts = taught.copy_to(tmp_path), tiny.write_jsonl(tmp_path / "p", PROMPTS[1:2])

    def route():
        cortiq(
            "dump-logits", path, "--prompts-jsonl", prompts, "--tokens", 1, "--out", tmp_path / "d"
        )
        return index_records(tmp_path / "d")[0].route

    assert route() == 1
    cmf.update_header(path, lambda h: h["skills"][0].update(prompt_contract="cmf-im-v1+system"))
    assert route() == 0
