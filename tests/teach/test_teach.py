import copy
import json
import random
import re
from pathlib import Path

from cmfjax import cmf
from cmfjax._io.files import sha256_file
from cmfjax.data import read_examples
from cmfjax.data.families import near_copies
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from cmfjax.teach.report.page import render
from tests.support import edits, tiny


def write_toml(path, settings):
    path.write_text(
        "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items())
    )
    return path


def teach_by_cli(cli, model, lesson, folder, *flags):
    config = write_toml(folder / "run.toml", tiny.SETTINGS | lesson)
    return cli(
        "teach",
        config,
        "--model",
        model,
        "--id",
        "parcels",
        "--out",
        folder / "out.cmf",
        "--json",
        *flags,
    )


def test_a_taught_file_is_active_and_extends_the_genome(taught, genome):
    report, file = taught.report, cmf.open(taught.path)
    assert [verdict["pass"] for verdict in report["verdicts"]] == [True] * 5
    assert report["gates"]["g2"]["records_b"] == 520
    assert report["gates"]["quality"]["skill"]["rate"] >= 0.9
    assert taught.path.read_bytes()[128 : genome.stat().st_size] == genome.read_bytes()[128:]
    events = [event["event"] for event in file.header["lineage"]]
    assert events == ["birth", "skill_committed", "router_fitted", "skill_gated"]
    assert file.skill("parcels")["status"] == "active"
    assert file.skill("parcels")["origin"]["evidence"]["sha256"] == sha256_file(report["evidence"])
    assert sorted(p.suffix for p in taught.path.parent.iterdir()) == [
        ".cmf",
        ".html",
        ".json",
        ".npz",
    ]


def test_the_report_is_one_page_that_states_the_claim(taught):
    page = Path(taught.report["reports"][0]).read_text("utf-8")
    diverted = taught.report["gates"]["g3_false_accepts"]["errors"]
    assert f"bit-identical logits, and {diverted} of 520 general prompts were diverted" in page
    assert page.count("<svg") == 3
    assert not re.search(r'<script|<link|src=|href="[^#]', page)


def test_users_text_in_the_report_stays_text(taught):
    report = copy.deepcopy(taught.report)
    report["gates"]["quality"]["rows"][0]["prompt"] = "<script>{{ 7 * 7 }}</script>"
    assert "&lt;script&gt;{{ 7 * 7 }}" in render(report)


def test_the_guard_stops_a_learning_rate_of_ten(checkpoint, lesson, tmp_path, cli):
    outcome = teach_by_cli(cli, checkpoint, lesson, tmp_path, "--learning-rate", 10)
    assert (outcome.code, outcome.json["status"]) == (1, "refused")
    assert re.search("guard refused .* and the bound is", outcome.err)
    assert "Lower --learning-rate" in outcome.err
    assert not (tmp_path / "out.cmf").exists()
    assert "refused" in (tmp_path / "out.report.html").read_text("utf-8")


def test_a_failed_gate_leaves_the_skill_in_quarantine(genome, lesson, tmp_path, cli):
    outcome = teach_by_cli(cli, genome, lesson, tmp_path, "--steps", 1)
    assert outcome.code == 1
    assert [v["gate"] for v in outcome.json["verdicts"] if not v["pass"]] == ["Quality"]
    assert "Train for more --steps" in outcome.err
    assert cmf.open(tmp_path / "out.cmf").skill("parcels")["status"] == "quarantine"
    assert Lanes(tmp_path / "out.cmf").decide([tiny.parcel(502)])[0].skill is None


def test_a_damaged_backbone_fails_g1_and_g2_and_the_report_says_where(genome, lesson, tmp_path):
    def damage(task, done, total):
        if task == "Fitting the router" and done == total:
            [candidate] = tmp_path.glob("*.work/*.candidate")
            edits.swap_rows(candidate, "model.layers.1.mlp.up_proj.weight")

    report = teach(tiny.teach_config(genome, lesson, tmp_path / "p.cmf"), progress=damage)
    assert (report["status"], [v["pass"] for v in report["verdicts"][:2]]) == (
        "quarantine",
        [False, False],
    )
    page = (tmp_path / "p.report.html").read_text("utf-8")
    assert "diverges at layer 1, ffn_up" in page
    assert "No claim is made" in page


def test_a_packed_four_bit_backbone_with_its_own_chat_template(lesson, tmp_path):
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.TEMPLATE}
    tokenizer = tiny.tokenizer_json(tiny.MARKERS, bos="<s>")
    folder = tiny.write_checkpoint(tmp_path / "hf", tokenizer=tokenizer, tokenizer_config=settings)
    report = teach(tiny.teach_config(folder, lesson, tmp_path / "p.cmf", quant="q4", packed=True))
    file = cmf.open(tmp_path / "p.cmf")
    assert (report["status"], file.header["genome"]["encoding"]) == ("active", "q4_block")
    assert file.skill("parcels")["prompt_contract"].startswith("chat-template:")
    assert Lanes(file).run([tiny.parcel(503)], 6)[0].text == "s"


def test_the_lesson_tells_learning_from_memory(taught, genome, lesson, tmp_path):
    rows = [*read_examples(lesson["examples"]), *read_examples(lesson["gate_examples"])]
    assert len(near_copies(rows)) > 0.95 * len(rows)
    quality = taught.report["gates"]["quality"]
    assert quality["skill"]["rate"] > quality["baselines"]["nearest_example"]["rate"] + 0.1
    draw = random.Random(0).choice
    files = {
        name: tiny.write_jsonl(
            tmp_path / name,
            [row | {"response": draw("ns")} for row in tiny.read_jsonl(lesson[name])],
        )
        for name in ("examples", "gate_examples")
    }
    report = teach(tiny.teach_config(genome, lesson | files, tmp_path / "p.cmf"))
    assert [v["gate"] for v in report["verdicts"] if not v["pass"]] == ["Quality"]


def test_one_long_row_is_named_and_left_out(genome, lesson, tmp_path):
    rows = tiny.read_jsonl(lesson["examples"])
    rows.insert(122, {"prompt": "é" * 400, "response": "n"})
    files, said = {"examples": tiny.write_jsonl(tmp_path / "rows", rows)}, []
    config = tiny.label_config(genome, lesson | files, tmp_path / "a.cmf", encoder="none")
    report = teach(config, notify=said.append)
    assert report["status"] == "active" and "left out: rows line 123." in " ".join(said)
    assert sum(report["data"]["sets"][name]["rows"] for name in ("train", "calibration")) == 200


def test_a_run_leaves_one_header_in_the_file(taught, genome):
    file = cmf.open(taught.path)
    spans, own = (
        file.parts[0].envelope,
        [e for n, e in file.tensors.items() if n.startswith("skill.")],
    )
    needed = spans.header.length + spans.directory.length + sum(entry.nbytes for entry in own)
    assert 0 <= taught.path.stat().st_size - genome.stat().st_size - needed < 4096
