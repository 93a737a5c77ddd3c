"""Check and time cmfjax on a GPU, with no network and no model, and write one JSON file.

    python -m tools.gpu_check [--out FILE] [--minutes N] [--record] [--rehearse]

The exit status is 1 unless every part finished and passed.
"""

import argparse
import os
import platform
import shutil
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from cmfjax._io.files import refuse_existing, write_json
from cmfjax.errors import CmfjaxError

from .parts import Part, run_together

_VERSION = 1
_PACKAGES = {"jax", "jaxlib", "torch", "transformers", "peft"}
# Left for stopping the last part and writing the file.
_CLOSING_SHARE = 0.02
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the parts share the GPU, with PyTorch too
    "HF_HUB_OFFLINE": "1",
}
# Slower, but it hands memory back at once.
_FREEING = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_TWINS = ("identity", "identity again")


def plan(folder, rehearse, record):
    """Stages in order: each one's weight in the time budget, and the parts that run together.

    Nothing is timed in the first, so the checks share it with runs that fill the compilation cache.
    """

    def part(name, function, environment=None, /, **arguments):
        cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "xla")}
        variables = _ENVIRONMENT | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"} | cache
        return Part(name, f"{__package__}.{function}", arguments, variables | (environment or {}))

    sizes, groups = ["0.6B", "8B"], ["edges", "sizes"]
    lessons = [("ffn", "f32"), ("lora", "bf16"), ("labels", "bf16")]
    models = [("0.6B", "f32"), ("0.6B", "bf16"), ("30B-A3B", "bf16")]
    identity = {"models": models, "layers": 2, "count": 96, "longest": 56}
    # Each 8B model takes a fifth of an H100, so only the small one is warmed up in two halves.
    warm_ups = [("0.6B", "inference"), ("0.6B", "training"), ("8B", "all")]
    if rehearse:
        sizes, groups, lessons, warm_ups = ["tiny"], groups[1:], lessons[2:], []
        identity = {"models": [("tiny mixture", "bf16")], "layers": 1, "count": 4, "longest": 12}
    uncached = _FREEING | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    first = [
        *(part(name, "identity:check", uncached, **identity) for name in _TWINS),
        *(part(f"teach {m}", "teaching:check", method=m, precision=p) for m, p in lessons),
        *(
            part(f"kernel {group}", "kernels:check", _FREEING, group=group, rehearse=rehearse)
            for group in groups
        ),
        *(
            part(f"warm-up {size} {half}", "speed:measure", _FREEING, name=size, half=half)
            for size, half in warm_ups
        ),
    ]
    stages = [(10, first)]
    for size in sizes:
        device = "cpu" if rehearse else "cuda"
        stages.append((2, [part(f"peers {size}", "peers:measure", name=size, device=device)]))
        stages.append((3, [part(f"cmfjax {size}", "speed:measure", name=size)]))
    load = {"name": sizes[-1], "rehearse": rehearse, "count": 160, "tokens": 32}
    load |= {"count": 3, "tokens": 2} if rehearse else {}
    stages.append((2, [part("load invariance", "identity:under_load", **load)]))
    return [*stages, (3, [part("kernel times", "kernels:times", rehearse=rehearse, record=record)])]


def across_processes(parts):
    first, second = (parts[name]["findings"] for name in _TWINS)
    same = {
        key: "sha256" in found and found["sha256"] == second.get(key, {}).get("sha256")
        for key, found in first.items()
    }
    outcome = {"pass": bool(same) and all(same.values()), "findings": same}
    return outcome if outcome["pass"] else outcome | {"fault": "not shown to be the same bits"}


def ratios(parts):
    """cmfjax's rate over its peer's, wherever both were measured."""
    found = {}
    for size in (name.removeprefix("cmfjax ") for name in parts if name.startswith("cmfjax ")):
        ours, theirs = (parts[f"{side} {size}"]["findings"] for side in ("cmfjax", "peers"))
        for work in ours:
            pair = [side.get(work, {}).get("tokens_a_second") for side in (ours, theirs)]
            if all(pair):
                found[f"{work}, {size}"] = round(pair[0] / pair[1], 3)
    return found


def run(stages, folder, seconds, report, out):
    """Time that a stage leaves goes to the later ones. The file is complete after each stage."""
    start, parts, weights = time.monotonic(), report["parts"], [weight for weight, _ in stages]
    for number, (_, together) in enumerate(stages, 1):
        deadline = start + seconds * sum(weights[:number]) / sum(weights)
        outcomes = run_together(together, folder, deadline)
        if _TWINS[0] in outcomes:
            outcomes["identity across processes"] = across_processes(outcomes)
        for name, outcome in outcomes.items():
            print(f"{'pass' if outcome['pass'] else 'FAIL'}  {name}  {outcome.get('fault', '')}")
        parts |= outcomes
        # A warm-up only saves time: the same work is judged when it is timed.
        judged = [part["pass"] for name, part in parts.items() if not name.startswith("warm-up")]
        report |= {
            "pass": number == len(stages) and all(judged),
            "seconds": round(time.monotonic() - start, 1),
            "times_the_peers": ratios(parts),
        }
        write_json(out, report)


def describe_machine():
    versions = {d.name: d.version for d in metadata.distributions() if d.name in _PACKAGES}
    return {"python": platform.python_version(), "cores": os.cpu_count()} | versions


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=9, help="for everything (default: 9)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--record", action="store_true", help="let auto pick the kernels that won")
    mode.add_argument("--rehearse", action="store_true", help="run tiny versions on a CPU")
    options = parser.parse_args(args)
    if not (options.rehearse or shutil.which("nvidia-smi")):
        parser.error("this machine has no NVIDIA driver. Without a GPU, use --rehearse")
    try:
        refuse_existing(options.out, overwrite=True)
    except CmfjaxError as error:
        parser.error(str(error))
    report = {"version": _VERSION, "rehearsal": options.rehearse, "machine": describe_machine()}
    report["parts"], seconds = {}, 60 * options.minutes * (1 - _CLOSING_SHARE)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as name:
        stages = plan(Path(name), options.rehearse, options.record)
        run(stages, Path(name), seconds, report, options.out)
    for work, ratio in report["times_the_peers"].items():
        print(f"{ratio:6.2f} times the peer: {work}")
    print(f"Wrote {options.out}" + ". A rehearsal says nothing about a GPU." * options.rehearse)
    return int(not report["pass"])


if __name__ == "__main__":
    sys.exit(main())
