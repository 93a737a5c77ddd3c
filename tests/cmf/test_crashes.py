"""Run as a script, this file appends to a model and dies, or runs out of space, part way."""

import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cmfjax import cmf
from cmfjax.errors import CmfjaxError


def append_in_another_process(path, form, fault, amount):
    from tests.support import edits

    path.with_suffix(".pickle").write_bytes(pickle.dumps(edits.ffn_skill(path)))
    command = [sys.executable, __file__, path, form, fault, str(amount)]
    return subprocess.run(command, capture_output=True, text=True)


def is_new(path):
    file = cmf.open(path)
    assert cmf.verify(file) == []
    return bool(file.skills) or file.header["provenance"] == "new"


@pytest.mark.parametrize("form", ["skill", "header"])
def test_a_kill_at_any_point_leaves_the_old_or_the_new_model(genome, genome_copy, form):
    original, outcomes = genome.read_bytes(), []
    for point in range(100):
        genome_copy.write_bytes(original)
        finished = append_in_another_process(genome_copy, form, "kill", point)
        outcomes.append(is_new(genome_copy))
        assert genome_copy.read_bytes()[128 : len(original)] == original[128:]
        if finished.returncode == 0:
            break
        assert finished.returncode == -signal.SIGKILL
        cmf.update_header(genome_copy, lambda header: header.update(provenance="new"))
        assert is_new(genome_copy)
    assert outcomes == sorted(outcomes)
    assert outcomes.count(False) >= 4
    assert outcomes.count(True) >= 2


@pytest.mark.parametrize(
    ("form", "room"), [("skill", 0), ("skill", 9000), ("skill", 29_000), ("header", 100)]
)
def test_a_full_disk_loses_nothing(genome_copy, form, room):
    before = genome_copy.read_bytes()
    finished = append_in_another_process(genome_copy, form, "full", len(before) + room)
    assert finished.stderr.startswith("cannot append to")
    assert genome_copy.read_bytes() == before


def die_at(point):
    """Points lie before each write and sync, and halfway through each write at the tail."""
    write, sync, passed = os.pwrite, os.fsync, iter(range(1000))

    def step():
        if next(passed) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def write_in_halves(descriptor, data, offset):
        step()
        if offset:
            write(descriptor, data[: len(data) // 2], offset)
            step()
        return write(descriptor, data, offset)

    os.pwrite, os.fsync = write_in_halves, lambda descriptor: step() or sync(descriptor)


def main(path, form, fault, amount):
    skill = pickle.loads(Path(path).with_suffix(".pickle").read_bytes())
    if fault == "kill":
        die_at(int(amount))
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(amount), int(amount)))
    try:
        if form == "skill":
            cmf.append_skill(path, *skill)
        else:
            cmf.update_header(path, lambda header: header.update(provenance="new"))
    except CmfjaxError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
