import shutil
from dataclasses import replace

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.cmf.hashing import hex64
from cmfjax.data import read_prompts
from cmfjax.gates.audit import audit
from cmfjax.gates.checks.trunk import Trunk, compare_trunk
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.model import convert
from cmfjax.model.settings import running_records
from cmfjax.routing.descriptors import Descriptor, skills_hash
from cmfjax.routing.fitting.fit import FitSettings, Prompts, fit_router
from cmfjax.skills.lora.adapter import Adapter, append_adapter
from tests.support import adapters, edits, tables, tiny


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def failures(report):
    assert report["pass"] == ("fail" not in statuses(report).values())
    return {c["name"]: c["summary"] for c in report["checks"] if c["status"] == "fail"}


def forge(path, skill_id):
    """Make a skill active, with passing reports that carry the file's true fingerprint."""
    report = {"status": "measured", "pass": True, "fingerprint": fingerprint(cmf.open(path))}
    gates = dict.fromkeys(("g1", "g2", "g3_false_accepts", "g3_recall", "quality"), report)

    def edit(header):
        [skill] = (skill for skill in header["skills"] if skill["id"] == skill_id)
        skill |= {"status": "active", "gate": {"status": "measured", "gates": gates}}

    cmf.update_header(path, edit)


def test_an_honest_file_passes_without_its_sidecar(taught, checkpoint, lesson, tmp_path, cli):
    command = ["audit", shutil.copy(taught.path, tmp_path), "--base", checkpoint]
    command += ["--general", lesson["general_gate"]]
    partial = cli(*command)
    assert partial.code == 1 and "--allow-incomplete" in partial.err
    assert cli(*command, "--allow-incomplete").code == 0
    assert partial.out.count("needs your own examples: --examples parcels=FILE") == 2
    report = cli(*command, "--examples", f"parcels={lesson['gate_examples']}", "--json").json
    names = ("hashes", "trunk", "stored_gates", "g2", "g3_false_accepts", "g3_recall", "quality")
    assert statuses(report) == dict.fromkeys(names, "pass")
    assert (report["complete"], report["general"]["uses_in_lineage"]) == (True, 1)
    assert list(report["base"]["sha256"]) == ["model.safetensors"]


@pytest.mark.parametrize("base", ["checkpoint", "genome"])
def test_one_changed_trunk_byte_fails(taught, base, request, tmp_path, cli):
    path = shutil.copy(taught.path, tmp_path)
    stored = edits.tensor_bytes(path, edits.UP)
    stored[4 * tiny.HIDDEN * 5] ^= 1
    stored.flush()
    outcome = cli("audit", path, "--base", request.getfixturevalue(base), "--max-error", 1)
    assert outcome.code == 1
    assert f"{edits.UP} differs from the original in rows [5]" in outcome.out


def test_swapped_rows_fool_every_hash_and_fail(genome_copy, checkpoint):
    edits.swap_rows(genome_copy, edits.UP)
    assert cmf.verify(cmf.open(genome_copy)) == []
    assert failures(audit(genome_copy, checkpoint)) == {
        "trunk": f"{edits.UP} differs from the original in rows [0, 1]"
    }


def test_a_forged_false_accept_gate_fails(taught, checkpoint, lesson, tmp_path):
    path = shutil.copy(taught.path, tmp_path)

    def prefer_the_skill(header):
        base = Descriptor.from_json(header["router"]["base"], tiny.HIDDEN)
        header["router"]["base"] = replace(base, mean=base.mean + 1).to_json(
            header["router"]["phi"]["layer"]
        )
        header["router"]["skills_hash"] = hex64(skills_hash(header))
        header["routing"]["novelty_theta"] = 1.0

    cmf.update_header(path, prefer_the_skill)
    stale = failures(audit(path, checkpoint, lesson["general_gate"]))
    assert "was measured with another router" in stale["stored_gates"]
    forge(path, "parcels")
    forged = failures(audit(path, checkpoint, lesson["general_gate"]))
    assert list(forged) == ["g2", "g3_false_accepts"]
    assert forged["g3_false_accepts"].startswith("520 of 520")


def test_a_forged_quality_gate_fails_on_the_reviewers_examples(taught, genome, lesson, tmp_path):
    path = shutil.copy(taught.path, tmp_path)
    for name in cmf.open(path).tensors:
        if name.startswith("skill."):
            rows = edits.tensor_bytes(path, name).view("<u8")
            rows[:] = rows[::-1].copy()
            rows.flush()
    forge(path, "parcels")
    report = audit(path, genome, lesson["general_gate"], {"parcels": lesson["gate_examples"]})
    assert list(failures(report)) == ["quality"]


def test_a_table_that_takes_general_prompts_by_key_fails(genome, lesson, tmp_path):
    path = tables.build_routed(genome, tmp_path, "key_first")
    forge(path, "plants")
    next(tmp_path.glob("*.npz")).unlink()
    with running_records(lookup_mode="off"):
        report = audit(path, genome, lesson["general_gate"])
    assert "key_first took" in failures(report)["g2"]
    assert (statuses(report)["g3_recall"], "quality" in statuses(report)) == ("not_run", False)


def test_a_useless_adapter_passes_the_general_gates_and_fails_quality(
    genome_copy, genome, lesson, tmp_path
):
    adapter = Adapter.read(adapters.write_random(tmp_path / "adapter"))
    append_adapter(genome_copy, "mine", adapter, "cmf-im-v1", {})
    own, general = (Prompts(read_prompts(lesson[name])) for name in ("examples", "general"))
    fit_router(genome_copy, "mine", own, general, FitSettings())
    forge(genome_copy, "mine")
    report = audit(genome_copy, genome, lesson["general_gate"], {"mine": lesson["gate_examples"]})
    assert (list(failures(report)), report["complete"]) == (["quality"], True)


def test_a_quantised_trunk_is_reproduced_and_its_error_measured(checkpoint, tmp_path):
    path, original = tmp_path / "q8.cmf", Trunk.open(checkpoint)
    convert(checkpoint, path, "q8")
    file, tensors = cmf.open(path), tiny.random_tensors()
    error = sum(np.square(file.dequantize(n) - t).sum() for n, t in tensors.items())
    size = sum(np.square(t).sum() for t in tensors.values())
    report = compare_trunk(file, original)
    assert (report["pass"], report["reproduced"]) == (True, len(tensors))
    assert report["relative_error"] == pytest.approx(np.sqrt(error / size), rel=1e-4)

    stored = edits.tensor_bytes(path, edits.UP)
    stored[0] ^= 1
    stored.flush()
    assert "is not its q8_row encoding" in compare_trunk(file, original)["problems"][0]
    assert compare_trunk(file, original, max_error=0.02)["within_max_error"] == 1
    edits.swap_rows(path, edits.UP)
    assert not compare_trunk(file, original, max_error=0.02)["pass"]


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"config": {"rope_theta": 500}}, "architecture"),
        ({"tokenizer_config": {"chat_template": tiny.TEMPLATE}}, "chat_template"),
        ({"tokenizer": tiny.tokenizer_json(tiny.MARKERS)}, "tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_weights_under_other_settings_fail(genome, tmp_path, change, setting):
    original = Trunk.open(tiny.write_checkpoint(tmp_path / "other", **change))
    assert compare_trunk(cmf.open(genome), original)["problems"] == [
        f"its {setting} differs from the original's"
    ]


def test_bad_input(taught, genome, lesson, cli):
    for arguments, cause in [
        (["--base", taught.path], "cannot vouch for itself"),
        (["--base", genome, "--examples", "parcels"], "ID=FILE"),
        (["--base", genome, "--examples", f"typo={lesson['examples']}"], "no skill 'typo'"),
        (["--base", genome, "--general", lesson["general"]], "used in training"),
    ]:
        outcome = cli("audit", taught.path, *arguments)
        assert (outcome.code, cause in outcome.err) == (2, True)
