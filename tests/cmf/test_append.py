import fcntl
import os

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.errors import CmfjaxError, LockedError
from tests.support import edits


def test_appends_keep_every_earlier_byte(genome_copy):
    versions = [genome_copy.read_bytes()]
    cmf.append_skill(genome_copy, *edits.ffn_skill(genome_copy))
    versions.append(genome_copy.read_bytes())
    cmf.update_header(genome_copy, lambda header: header["skills"][0].update(status="retired"))
    latest = genome_copy.read_bytes()
    assert all(latest[128 : len(earlier)] == earlier[128:] for earlier in versions)
    file = cmf.open(genome_copy)
    assert cmf.verify(file) == []
    assert file.skill("extra")["status"] == "retired"
    assert [event["event"] for event in file.header["lineage"]] == ["birth", "skill_committed"]
    assert [segment["kind"] for segment in file.header["segments"]] == ["genome", "skill"]
    np.testing.assert_array_equal(
        file.dequantize(f"skill.extra.{edits.UP}"), file.dequantize(edits.UP) * 1.5
    )


def test_new_bytes_are_synced_before_the_envelope_points_at_them(genome_copy, monkeypatch):
    calls, write = [], os.pwrite
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("sync"))
    monkeypatch.setattr(
        os,
        "pwrite",
        lambda f, data, at: calls.append("tail" if at else "envelope") or write(f, data, at),
    )
    cmf.append_skill(genome_copy, *edits.ffn_skill(genome_copy))
    assert calls == ["tail", "tail", "tail", "sync", "envelope", "sync"]


def test_a_second_writer_is_told_that_the_file_is_locked(genome_copy):
    with genome_copy.open("rb") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(LockedError, match="locked"):
            cmf.append_skill(genome_copy, *edits.ffn_skill(genome_copy))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": [1]}, "state_effect"),
        ({"overrides": [{"name": edits.UP, "base_hash": "1"}]}, "another base"),
        ({"bound": {"genome_id": "x", "generation": 0, "master_trunk_hash": "1"}}, "bound to"),
        ({"kind": "prefix"}, "kind"),
        ({"id": "other"}, "does not belong"),
    ],
)
def test_an_invalid_record_changes_nothing(genome_copy, change, message):
    before, (record, tensors) = genome_copy.read_bytes(), edits.ffn_skill(genome_copy)
    with pytest.raises(CmfjaxError, match=message):
        cmf.append_skill(genome_copy, record | change, tensors)
    assert genome_copy.read_bytes() == before


@pytest.mark.parametrize(
    "edit", [lambda h: h["arch"].update(rope_theta=5.0), lambda h: h.pop("genome")]
)
def test_a_header_update_cannot_change_the_genome(genome_copy, edit):
    before = genome_copy.read_bytes()
    with pytest.raises(CmfjaxError, match="sealed"):
        cmf.update_header(genome_copy, edit)
    assert genome_copy.read_bytes() == before
