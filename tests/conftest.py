import gc
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import jax
import pytest

from cmfjax.cli import main
from cmfjax.gates.checks import identity
from cmfjax.model import convert
from cmfjax.model.encoder import choosing
from cmfjax.teach import teach
from tests.support import peers, tiny, tiny_encoder

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Keeps the suite, and the programs that it starts, out of the user's own cache.

    A cache that is named in the environment is used, which makes later runs much faster.
    """
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(shared_by_workers / "xla")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(caches / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("caches"))
    jax.config.update("jax_compilation_cache_dir", folder)
    # Most programs here are small, and the workers and their children compile the same ones.
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def long_prompts():
    """G2's own count of long replies, which would take half of every `teach` on the tiny model.

    `tests/engine/test_leaks.py` runs them all.
    """
    usual = identity.LONG_PROMPTS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity, "LONG_PROMPTS", 8)
        yield usual


@pytest.fixture(scope="session", autouse=True)
def encoder(tmp_path_factory):
    """The folder of a tiny encoder, which stands in for the defaults so that nothing downloads."""
    folder = tiny_encoder.write(tmp_path_factory.mktemp("encoder") / "tiny-encoder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "ENGLISH", str(folder))
        patch.setattr(choosing, "MULTILINGUAL", str(folder))
        yield folder


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Linux allows a process 65,530 mappings. Each compiled program takes several."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    peers.require(folder.is_dir(), "the reference data in ../shared is not there")
    return folder


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    return peers.converted(peers.SMOLLM2, tmp_path_factory.mktemp("smollm2") / "smollm2.cmf")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny")


@pytest.fixture(scope="session")
def genome(checkpoint):
    """A sealed tiny model. Shared: copy it before changing it."""
    convert(checkpoint, checkpoint.with_suffix(".cmf"), "f32")
    return checkpoint.with_suffix(".cmf")


@pytest.fixture
def genome_copy(genome, tmp_path):
    return Path(shutil.copy(genome, tmp_path / "model.cmf"))


@pytest.fixture(scope="session")
def lesson(tmp_path_factory):
    """Data files for teaching the tiny model, by the name of their setting."""
    return tiny.write_lesson(tmp_path_factory.mktemp("lesson"))


@dataclass
class Taught:
    path: Path
    report: dict

    def copy_to(self, folder):
        shutil.copy(self.report["evidence"], folder)
        return Path(shutil.copy(self.path, folder))


@pytest.fixture(scope="session")
def taught(genome, lesson, tmp_path_factory):
    """The tiny model with an active skill, `parcels`. Shared: use `copy_to` before changing it."""
    out = tmp_path_factory.mktemp("taught") / "parcels.cmf"
    return Taught(out, teach(tiny.teach_config(genome, lesson, out)))


@pytest.fixture(scope="session")
def labelled(genome, lesson, tmp_path_factory):
    """Like `taught`, with a label skill on the tiny encoder."""
    out = tmp_path_factory.mktemp("labelled") / "parcels.cmf"
    config = tiny.label_config(genome, lesson, out, min_precision=0.9)
    return Taught(out, teach(config, cache=out.with_name("cache")))


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run
