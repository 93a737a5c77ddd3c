"""No command destroys its own input or a working model, and a failing disk is a message."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cmfjax import cmf
from cmfjax._io.files import publish, sha256_file
from cmfjax.errors import InputError
from cmfjax.routing.evidence import Evidence, find_sidecar
from cmfjax.teach import teach
from cmfjax.teach.report.page import report_paths
from cmfjax.teach.work.workspace import open_workspace
from tests.support import edits, tiny


def test_an_output_is_never_its_own_input(genome_copy, checkpoint, lesson, tmp_path, cli):
    folder, prompts = (
        shutil.copytree(checkpoint, tmp_path / "hf"),
        shutil.copy(lesson["examples"], tmp_path),
    )
    weights = folder / "model.safetensors"
    commands = [
        ("dump-logits", genome_copy, "--prompts-jsonl", prompts, "--out", genome_copy),
        ("dump-logits", genome_copy, "--prompts-jsonl", prompts, "--out", prompts),
        ("dequant", genome_copy, "--name", edits.UP, "--out", genome_copy),
        ("convert", "--model", folder, "--output", weights),
        ("teach", "--model", genome_copy, "--id", "a", "--examples", prompts, "--out", prompts),
    ]
    for command in commands:
        before, outcome = sha256_file(command[-1]), cli(*command, "--force")
        assert (outcome.code, "also an input" in outcome.err) == (2, True)
        assert sha256_file(command[-1]) == before


def test_a_failed_run_leaves_an_active_model_and_its_report(taught, genome, lesson, tmp_path):
    path = taught.copy_to(tmp_path)
    kept = [path, *(Path(shutil.copy(page, tmp_path)) for page in taught.report["reports"])]
    before = [*map(sha256_file, kept)]
    report = teach(tiny.teach_config(genome, lesson, path, min_score=1.5), overwrite=True)
    assert (report["status"], Path(report["out"]).name) == ("quarantine", "parcels.failed.cmf")
    assert [*map(sha256_file, kept)] == before


def test_copying_over_an_open_model_is_an_error_and_an_append_is_not(taught, genome, tmp_path):
    path = taught.copy_to(tmp_path)
    file = cmf.open(path)
    cmf.update_header(path, lambda header: header.update(note="later"))
    assert file.dequantize(edits.UP).tobytes() == cmf.open(genome).dequantize(edits.UP).tobytes()
    shutil.copyfile(genome, path)
    with pytest.raises(InputError, match="overwritten while it was open"):
        file.dequantize(f"skill.parcels.{edits.UP}")


def test_the_sidecar_is_found_through_a_link_and_past_a_cut_copy(taught, tmp_path):
    (tmp_path / "link.cmf").symlink_to(taught.path)
    sidecar = Path(taught.report["evidence"])
    (tmp_path / f"a{sidecar.name}").write_bytes(sidecar.read_bytes()[:100])
    assert find_sidecar(cmf.open(tmp_path / "link.cmf")) == sidecar
    assert "parcels" in Evidence.of(cmf.open(tmp_path / "link.cmf")).classes


def test_only_cmf_is_an_extension():
    assert report_paths(Path("qwen2.5-wx"))[0].name == "qwen2.5-wx.report.html"


def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    for pid in (dead.pid, os.getppid()):
        (tmp_path / f"out.{pid}.partial").write_text("half")
    with publish(tmp_path / "out") as stream:
        stream.write(b"whole")
    assert {path.name for path in tmp_path.iterdir()} == {"out", f"out.{os.getppid()}.partial"}


def test_the_work_folder_goes_only_after_its_lock_is_closed(tmp_path, monkeypatch):
    def as_on_nfs(folder, remove=shutil.rmtree, **options):
        assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(folder))]
        remove(folder, **options)

    monkeypatch.setattr(shutil, "rmtree", as_on_nfs)
    with open_workspace(tmp_path / "work", "a"):
        pass
    assert not (tmp_path / "work").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_standard_output_is_a_message(genome):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "cmfjax", "info", genome]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "error: the output: No space left on device\n")
