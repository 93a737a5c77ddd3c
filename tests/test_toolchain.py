import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from cmfjax.cli.runtime import GPU_FLAGS, with_gpu_flags
from cmfjax.engine import toolchain
from cmfjax.engine.paths import describe_path
from cmfjax.model import load

PROBE = """
import os, jax
from cmfjax.cli.runtime import configure_jax
configure_jax()
print(jax.numpy.ones(2).sum(), os.environ["XLA_FLAGS"])
"""


def test_where_a_gpu_backend_is_installed_xla_gets_flags_that_it_knows(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    search = os.pathsep.join([str(tmp_path), *sys.path])
    own = "--xla_gpu_enable_triton_gemm=true"
    environment = os.environ | {"PYTHONPATH": search, "XLA_FLAGS": own, "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", PROBE], env=environment, text=True)
    total, *flags = printed.split()
    assert (total, len(flags)) == ("2.0", len(GPU_FLAGS))
    assert {own, "--xla_gpu_deterministic_ops=true"} < {*flags}


@pytest.mark.parametrize("given", ["/home/me/flags.txt", with_gpu_flags("")])
def test_a_file_of_flags_or_a_whole_set_is_left_alone(given):
    assert with_gpu_flags(given) == given


def test_only_flags_of_the_backend_in_use_change_the_fingerprint(genome, monkeypatch):
    def path(flags):
        monkeypatch.setenv("XLA_FLAGS", flags)
        return describe_path(config)

    config = load(genome).config
    assert not path("").keys() & {"xla_flags", "libraries"}, "stored dumps would be refused"
    assert path(with_gpu_flags("--xla_dump_to=here")) == path("")
    assert path("--xla_cpu_enable_fast_math=true")["fingerprint"] != path("")["fingerprint"]


def test_a_gpu_path_names_its_flags_and_cuda_libraries(monkeypatch):
    wheels = {"nvidia-cublas": "13.1", "jax_cuda13_pjrt": "0.11.2", "rich": "15"}
    installed = [SimpleNamespace(name=name, version=version) for name, version in wheels.items()]
    monkeypatch.setattr(toolchain.metadata, "distributions", lambda: installed)
    monkeypatch.setattr(toolchain, "_cuda_wheels", toolchain._cuda_wheels.__wrapped__)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_b=1 --xla_cpu_c=1 --xla_gpu_a=1 --xla_gpu_b=2")
    gpu = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version="cuda\n13000"))
    assert toolchain.describe_toolchain(gpu) == {
        "xla_flags": ["--xla_gpu_a=1", "--xla_gpu_b=2"],
        "libraries": {
            "runtime": "cuda 13000",
            "jax-cuda13-pjrt": "0.11.2",
            "nvidia-cublas": "13.1",
        },
    }
