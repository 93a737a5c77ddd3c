"""What holds users' prompts is their own, and no cache is trusted."""

import os
import pickle
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from cmfjax._io import caching
from cmfjax.cli.runtime import trim


def test_only_the_model_is_readable_by_others(labelled):
    private = [
        *labelled.report["reports"],
        labelled.report["evidence"],
        labelled.path.with_name("cache"),
    ]
    assert [Path(path).stat().st_mode & 0o077 for path in private] == [0] * 4
    labelled.path.with_name("usual").touch()
    assert labelled.path.stat().st_mode == labelled.path.with_name("usual").stat().st_mode


class Planted:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(("mode", "value"), [(4, pickle.dumps(Planted())), (1, b"sum!first")])
def test_a_row_that_is_a_pickle_or_damaged_is_a_miss(tmp_path, mode, value):
    caching.keep(tmp_path, {"a": b"first", "b": b"second"})
    with closing(sqlite3.connect(tmp_path / "cache.db")) as db, db:
        db.execute("UPDATE Cache SET mode = ?, value = ? WHERE key = 'a'", [mode, value])
    assert caching.recall(tmp_path, "ab") == [None, b"second"]


@pytest.mark.parametrize("kept", [0, 4096])
def test_a_damaged_cache_is_rebuilt(tmp_path, kept):
    caching.keep(tmp_path, {"a": b"first"})
    start = (tmp_path / "cache.db").read_bytes()[:kept]
    (tmp_path / "cache.db").write_bytes(start + b"not a database " * 5000)
    assert caching.recall(tmp_path, "a") == [None]
    caching.keep(tmp_path, {"a": b"again"})
    assert caching.recall(tmp_path, "a") == [b"again"]


def test_both_caches_have_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "SIZE_LIMIT", 1 << 20)
    for turn in range(8):
        caching.keep(tmp_path / "states", {f"{turn} {n}": bytes(10_000) for n in range(50)})
    assert (tmp_path / "states/cache.db").stat().st_size < 1.2 * (1 << 20)
    (programs := tmp_path / "xla").mkdir()
    for age in range(5):
        (programs / str(age)).write_bytes(bytes(100))
        os.utime(programs / str(age), (1e9 - age, 1e9))
    trim(programs, 250)
    assert sorted(path.name for path in programs.iterdir()) == ["0", "1"]


def test_a_damaged_program_is_forgotten(genome, tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}

    def run():
        command = [sys.executable, "-m", "cmfjax", "run", genome, "-p", "a", "-n", "1", "--greedy"]
        return subprocess.run(command, env=env, capture_output=True, check=True)

    first, programs = run(), [*(tmp_path / "cmfjax/xla").iterdir()]
    programs[0].write_bytes(b"damaged")
    again = run()
    assert (again.stdout, b"warning" in again.stderr) == (first.stdout, False)
    assert not programs[0].exists() or programs[0].read_bytes() != b"damaged"
