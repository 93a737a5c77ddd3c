"""Opening and verifying a file against a plain read, and the memory of converting and loading.

python -m tools.benchmarks.container
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cmfjax import cmf
from tools.support.timing import best_seconds, describe_machine

IMPORT = "import sys, jax, cmfjax.model as m; jax.numpy.ones(1).block_until_ready()"
LOAD = (
    "w = m.load(sys.argv[1], packed={}).weights; print(sum(x.nbytes for x in jax.tree.leaves(w)))"
)


def plain_read(path):
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass


def in_new_process(code, *args):
    """What the code prints, and its peak resident size in MB."""
    command = [sys.executable, "-c", f"{IMPORT}; {code}", *map(str, args)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed: {code}")
    return output, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    print(describe_machine())
    print("| Work | Result |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        paths = {quant: Path(folder) / f"{quant}.cmf" for quant in ("f32", "q8", "q4")}
        _, idle = in_new_process("pass")
        for quant, path in paths.items():
            _, peak = in_new_process("m.convert(*sys.argv[1:])", args.model, path, quant)
            size = path.stat().st_size / 1e6
            print(f"| Convert to {quant}, {size:.0f} MB | {peak - idle:.0f} MB above idle |")
        for quant, path in paths.items():
            held, _ = in_new_process(LOAD.format(quant != "f32"), path)
            print(f"| Weights in memory, {quant} | {int(held) / 1e6:.0f} MB |")

        path = paths["f32"]
        runs = {"open": lambda: cmf.open(path), "verify": lambda: cmf.verify(cmf.open(path))}
        seconds = best_seconds(runs | {"read": lambda: plain_read(path)}, 3)
        verify, read = (path.stat().st_size / 1e9 / seconds[name] for name in ("verify", "read"))
        print(f"| Open | {seconds['open'] * 1e3:.0f} ms |")
        print(f"| Verify | {verify:.1f} GB/s; a plain read from the page cache, {read:.1f} GB/s |")


if __name__ == "__main__":
    main()
