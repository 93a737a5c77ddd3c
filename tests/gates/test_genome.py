import shutil
from pathlib import Path

from cmfjax import cmf
from cmfjax.model import convert
from tests.support import edits


def test_an_append_passes(genome, genome_copy, cli):
    cmf.append_skill(genome_copy, *edits.ffn_skill(genome_copy))
    outcome = cli("genome-verify", genome, genome_copy)
    assert (outcome.code, outcome.json["pass"]) == (0, True)
    assert outcome.json["entries_f1"] == outcome.json["entries_f0"] + 1
    assert cli("genome-verify", genome_copy, genome).code == 1


def test_swapped_rows_fool_hash64_and_fail_g1(genome, genome_copy, cli):
    edits.swap_rows(genome_copy, edits.UP)
    assert cmf.verify(cmf.open(genome_copy)) == []
    outcome = cli("genome-verify", genome, genome_copy)
    file = cmf.open(genome)
    assert (outcome.code, outcome.json["equal"], outcome.json["pass"]) == (1, True, False)
    assert (
        outcome.json["prefix_first_diff"]
        == file.parts[0].envelope.data.offset + file.tensors[edits.UP].offset
    )


def test_a_change_to_an_earlier_skill_fails_g1(genome_copy, tmp_path, cli):
    cmf.append_skill(genome_copy, *edits.ffn_skill(genome_copy))
    later = Path(shutil.copy(genome_copy, tmp_path / "later.cmf"))
    [tensor] = (name for name in cmf.open(later).tensors if name.startswith("skill."))
    edits.swap_rows(later, tensor)
    report = cli("genome-verify", genome_copy, later).json
    assert report["trunk_sha256_equal"] and report["all_entries_equal"] and not report["pass"]


def test_another_trunk_fails(genome, checkpoint, tmp_path, cli):
    convert(checkpoint, tmp_path / "half.cmf", "f16")
    report = cli("genome-verify", genome, tmp_path / "half.cmf").json
    assert (report["equal"], report["trunk_entries_equal"], report["pass"]) == (False, 0, False)


def test_a_repointed_data_section_fails(genome, tmp_path, cli):
    moved = shutil.copy(genome, tmp_path)
    with (tmp_path / genome.name).open("r+b") as stream:
        stream.seek(0x30)
        stream.write((0).to_bytes(8, "little"))
    report = cli("genome-verify", genome, moved).json
    assert (report["prefix_bytes_equal"], report["all_entries_equal"], report["pass"]) == (
        True,
        True,
        False,
    )
