"""Plant one fault at a time in a copy of the source, and see that the tests notice.

    python -m tools.checks.planted_faults [WORD ...]

A word selects the faults whose file has it in its path. It exits 1 if any fault goes unnoticed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FAULTS = Path(__file__).with_suffix(".toml")
_TESTS_FAILED = 1


def outcome(fault, compiled):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "checkout")
        for name in ("cmfjax", "tests", "tools", "docs"):
            shutil.copytree(ROOT / name, copy / name)
        shutil.copy(ROOT / "pyproject.toml", copy)
        Path(scratch, "shared").symlink_to(ROOT.parent / "shared")
        source = copy / "cmfjax" / fault["file"]
        if (text := source.read_text("utf-8")).count(fault["right"]) != 1:
            return "out of date"
        source.write_text(text.replace(fault["right"], fault["wrong"]), "utf-8")
        quick = {"JAX_COMPILATION_CACHE_DIR": compiled, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        tests = [f"tests/{name}" for name in fault["tests"].split()]
        code = subprocess.run(
            [sys.executable, "-m", "pytest", "-x", "-m", "not hub", *tests],
            cwd=copy,
            env=quick | os.environ | {"PYTHONPATH": str(copy)},
            capture_output=True,
        ).returncode
    return {0: "UNNOTICED", _TESTS_FAILED: "noticed"}.get(code, "did not run")


def main(words):
    faults = tomllib.loads(FAULTS.read_text("utf-8"))["faults"]
    faults = [f for f in faults if not words or any(word in f["file"] for word in words)]
    found = []
    with tempfile.TemporaryDirectory() as compiled, ThreadPoolExecutor(2) as pool:
        outcomes = pool.map(partial(outcome, compiled=compiled), faults)
        for fault, result in zip(faults, outcomes, strict=True):
            print(f"{result:11} {fault['file']}: {fault['right']} -> {fault['wrong']}", flush=True)
            found.append(result == "noticed")
    print(f"{sum(found)} of {len(found)} faults were noticed")
    return not all(found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
