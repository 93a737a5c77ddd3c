import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cmfjax._io.files import sha256_file
from cmfjax._io.progress import silent
from cmfjax.errors import InputError
from cmfjax.model import bf16_compute
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from cmfjax.teach.preflight import costs, machine
from cmfjax.teach.preflight.estimate import few_examples, preflight
from cmfjax.teach.preparation import Prepared
from cmfjax.teach.report.provenance import gate_uses
from tests.support import tiny


def estimate(config):
    prepared = Prepared.of(config)
    shop = prepared.workshop(config.out.parent, None, False, silent)
    return preflight(shop, prepared.method, config.identity_tokens)


def test_the_report_holds_the_estimate_and_where_everything_came_from(taught, genome):
    report = taught.report
    assert report["preflight"]["seconds"].keys() < report["seconds"].keys()
    assert report["preflight"]["memory_parts"]["weights"] == sum(
        values.nbytes for values in tiny.random_tensors().values()
    )
    assert report["peak_memory"] > report["preflight"]["memory_parts"]["weights"]
    assert report["model"]["sha256"] == {genome.name: sha256_file(genome)}
    assert "source_revision" in report["model"]["provenance"]
    assert report["forward_path"]["rows"] == 16
    splits = [part["split"] for part in report["data"]["sets"].values()]
    assert splits == ["90% of the file", "10% of the file", *["the whole file"] * 3]


def test_a_run_that_cannot_fit_is_refused_with_a_setting_that_does(genome, lesson, tmp_path):
    limit = costs.RUNTIME_BYTES / 1e9 + 0.3
    config = tiny.teach_config(
        genome, lesson, tmp_path / "p.cmf", batch_size=40_000, memory_limit=limit
    )
    with pytest.raises(InputError, match=r"set batch_size = \d+ in the config") as refusal:
        teach(config)
    assert list(tmp_path.iterdir()) == []
    advised = int(re.search(r"batch_size = (\d+)", str(refusal.value))[1])
    assert estimate(replace(config, batch_size=advised))["memory_available"] == round(limit * 1e9)
    with pytest.raises(InputError, match="batch_size"):
        estimate(replace(config, batch_size=2 * advised))
    with pytest.raises(InputError, match="choose a smaller --model"):
        estimate(replace(config, memory_limit=0.01))


def test_a_gpu_is_judged_by_the_pool_of_jax(genome, lesson, tmp_path, monkeypatch):
    config, stats = tiny.teach_config(genome, lesson, tmp_path / "p.cmf"), {"bytes_limit": 10**9}
    monkeypatch.setattr(machine, "_device_stats", lambda: stats)
    wide = estimate(config)
    with bf16_compute():
        assert 2 * estimate(config)["memory_parts"]["weights"] == wide["memory_parts"]["weights"]
    stats["bytes_limit"] = round(wide["memory"] * 0.75 / 0.895)
    with pytest.raises(InputError, match=r"only 75% .* XLA_PYTHON_CLIENT_MEM_FRACTION=0\.9,"):
        estimate(config)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    with pytest.raises(InputError) as refusal:
        estimate(config)
    assert "FRACTION" not in str(refusal.value)


def test_a_disk_too_small_for_the_model_or_its_checkpoints_is_refused(
    taught, genome, lesson, tmp_path, monkeypatch
):
    def with_free(size, **changes):
        monkeypatch.setattr(machine.shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
        return estimate(tiny.teach_config(genome, lesson, tmp_path / "p.cmf", **changes))

    written = taught.path.stat().st_size
    with_free(written)
    for size, changes in [(0.9 * written, {}), (written, {"steps": 200})]:
        with pytest.raises(InputError, match=f"to the disk of {tmp_path}, which has"):
            with_free(size, **changes)


def test_few_examples_get_their_interval():
    # The exact interval of 9 in 10, as in any table of them.
    assert "0.90 means 0.55 to 1.00, and the recall gate fails at 2 missed" in few_examples(10)
    assert few_examples(400) is None


def test_discarded_attempts_count_as_uses_by_their_reports(taught, tmp_path):
    attempt = json.loads(json.dumps(taught.report["gate_uses"]))
    attempt["gate"]["judged_candidates"] = ["another"]
    (tmp_path / "first.report.json").write_text(json.dumps({"gate_uses": attempt}))
    (tmp_path / "sales.report.json").write_text("{}")
    uses = gate_uses(taught.report, tmp_path)
    assert (uses["gate"]["uses"], uses["general_gate"]["uses"]) == (2, 1)


def test_a_few_long_rows_finish_with_an_honest_report(genome, lesson, tmp_path):
    rows = [row | {"prompt": "é" * 244 + row["prompt"]} for row in tiny.parcel_examples(range(60))]
    rows[0]["ticket_id"] = "T1"
    files = {"examples": tiny.write_jsonl(tmp_path / "long", rows), "gate_examples": None}
    config, lines = tiny.teach_config(genome, lesson | files, tmp_path / "p.cmf"), []
    assert 490 < len(Lanes(genome).frame.encode_prompt(rows[0]["prompt"])) < 510
    report = teach(replace(config, steps=4, batch_size=1), notify=lines.append)
    count = report["gates"]["quality"]["n"]
    assert re.match(r"Expect about \d+ \w+ and [\d.]+ GB", lines[0])
    assert lines[1].startswith(f"With {count} gate examples the intervals are wide")
    assert lines[2] == "Unused columns of long: ['ticket_id']."
    title, given, learns = lines[3].split("\n")
    first = rows[int(re.search(r"long line (\d+)", title)[1]) - 1]
    framed = f"<|im_start|>user\n{first['prompt']}<|im_end|>\n<|im_start|>assistant\n"
    assert (given, learns) == (
        f"  given   {framed!r}",
        f"  learns  '{first['response']}<|im_end|>'",
    )
    assert lines[1] in [note["text"] for note in report["notes"]]
    assert report["gates"]["g3_recall"]["in_scope_recall_interval"][0] < 0.8
    assert (report["status"], report["gates"]["quality"]["gate"]["pass"]) == ("quarantine", False)
