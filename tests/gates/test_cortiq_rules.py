"""Small rules of cortiq's gate tools, through the command line."""

import hashlib
import json

import pytest

from cmfjax import cmf
from cmfjax.gates import dump_logits
from cmfjax.gates.dumps import meta_path
from cmfjax.routing import Lanes
from cmfjax.skills.lookup.entries import read_entries
from cmfjax.skills.lookup.record import build_lookup
from tests.support import edits, tables, tiny


@pytest.fixture
def prompts(tmp_path):
    rows = [
        {"prompt": "who wrote Hamlet", "lang": "en", "src": "two\nlines"},
        {"prompt": tiny.parcel(502), "lang": "xx", "src": "depot"},
    ]
    return tiny.write_jsonl(tmp_path / "prompts.jsonl", rows)


def test_a_failed_dump_leaves_no_older_one(genome, prompts, tmp_path, monkeypatch, cli):
    dump_logits(genome, prompts, out := tmp_path / "dump", tokens=1)
    command = ["dump-logits", genome, "--prompts-jsonl", prompts, "--force", "--out"]
    assert (cli(*command, prompts).code, prompts.exists()) == (2, True)
    monkeypatch.setattr(Lanes, "logits", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dump_logits(genome, prompts, out, tokens=1, overwrite=True)
    assert list(tmp_path.iterdir()) == [prompts]


def test_an_old_sidecar_is_warned_of(genome, prompts, tmp_path, cli):
    dump_logits(genome, prompts, out := tmp_path / "dump", tokens=1)
    assert "warning" not in cli("logits-compare", out, out).err
    meta = json.loads(meta_path(out).read_text())
    del meta["key_first_indices"]
    meta_path(out).write_text(json.dumps(meta))
    assert "no key_first_indices" in cli("logits-compare", out, out).err


def test_running_on_another_backend_is_warned_of(taught, tmp_path, cli):
    command = ["run", path := taught.copy_to(tmp_path), "-p", "hi", "-n", 1]
    assert "warning" not in cli(*command).err
    cmf.update_header(path, lambda header: header["router"]["measured"].update(phi_backend="tpu"))
    assert "fitted on the tpu backend" in cli(*command).err


def test_the_lineage_holds_the_hash_of_the_gate_files_bytes(taught, tmp_path, cli):
    path, gate = taught.copy_to(tmp_path), tmp_path / "gate.json"
    gate.write_text(json.dumps(taught.report["gates"]["g3_false_accepts"], indent=7))
    cli("skill-gate", path, "--id", "parcels", "--gate", gate, "--status", "quarantine")
    detail = cmf.open(path).header["lineage"][-1]["detail"]
    assert detail["gate_sha256"] == hashlib.sha256(gate.read_bytes()).hexdigest()


def test_route_eval_prints_each_row_and_each_language(taught, prompts, cli):
    outcome = cli("route-eval", taught.path, "--prompts-jsonl", prompts, "--expect", "backbone")
    first, second, *rest = outcome.out.splitlines()
    assert first.startswith("   0 ok   en:two lines | to backbone, score ")
    assert second.startswith("   1 MISS xx:depot | to parcels, score ")
    assert "language xx: 0 of 1 went to backbone; error upper95 1.0000" in rest
    assert "routes: backbone 1, parcels 1" in rest


def test_a_source_name_resolves_to_the_entry_that_answers_it(genome, tmp_path):
    entries = read_entries(tiny.write_jsonl(tmp_path / "t.jsonl", tables.ENTRIES))
    build_lookup(genome, entries, "plants", path := tmp_path / "plants.cmf")
    cmf.append_skill(path, *edits.ffn_skill(path))
    lookup, names = Lanes(path).lookup, ("Abies balsamea", "Fragaria", "oak")
    assert [lookup.entry_of("plants", name) for name in names] == [0, 1, None]
    assert lookup.entry_of("extra", "Fragaria") is None
