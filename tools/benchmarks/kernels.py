"""Check and time every kernel on a GPU. It needs no network, and no model.

Each kernel must match float64 and give the same bits on every run. It is then timed beside its XLA
reference, PyTorch and a plain copy. The exit status is 1 unless every check was made and passed.

    python -m tools.benchmarks.kernels [--record] [--rehearse]
"""

import argparse
import json
import os
import sys
import time
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np

from cmfjax._io.files import write_json
from cmfjax._numeric.integers import ceil_div
from cmfjax.errors import CmfjaxError
from cmfjax.kernels import dispatch
from tools.support import kernel_cases
from tools.support.timing import best_seconds, describe_machine

# No case starts later than this, which keeps the whole command under 8 minutes.
LAST_START_SECONDS = 400


@dataclass(frozen=True)
class Effort:
    reruns: int = 10
    rounds: int = 6
    calls: int = 10
    """Calls queued before each wait."""
    spread_bytes: int = 2**28
    """A call runs on copies of the operands until they pass this size, far beyond the L2 cache."""


@dataclass
class Result:
    case: kernel_cases.Case
    fault: str | None = None
    error: float = np.nan
    seconds: dict[str, float] = field(default_factory=dict)
    traffic: int = 0


def edge_cases():
    return (
        kernel_cases.awkward_cases() + kernel_cases.small_cases() + kernel_cases.paged_cases(False)
    )


def timed_cases():
    return [
        *kernel_cases.model_cases(),
        kernel_cases.attention_case(8, 9, 3, 512, 64),
        *kernel_cases.paged_cases(True),
    ]


def check(case, effort):
    kernel, operands = jax.jit(case.function("pallas")), jax.device_put(case.operands)
    first = jax.device_get(kernel(*operands))
    # A gradient is a second pass over the operands.
    passes = 1 + bool(case.differentiated)
    traffic = passes * sum(x.nbytes for x in case.operands) + sum(x.nbytes for x in first)
    result = Result(case, error=case.error(first, case.expected()), traffic=traffic)
    wanted = [x.tobytes() for x in first]
    reruns = (jax.device_get(kernel(*operands)) for _ in range(effort.reruns))
    if result.error > 1:
        result.fault = "differs from float64"
    elif any([x.tobytes() for x in rerun] != wanted for rerun in reruns):
        result.fault = "differs from run to run"
    return result


def time_case(case, effort):
    from tools.support import kernel_peers  # it loads PyTorch, which the checks do not need

    count = min(ceil_div(effort.spread_bytes, sum(x.nbytes for x in case.operands)), 16)
    copies = [jax.device_put(case.operands, may_alias=False) for _ in range(count)]

    def with_jax(impl):
        each = jax.jit(lambda copies: [case.function(impl)(*operands) for operands in copies])
        return lambda: [each(copies) for _ in range(effort.calls)]

    runs = {"kernel": with_jax("pallas"), "XLA": with_jax("xla")}
    if kernel_peers.available():
        runs["PyTorch"] = kernel_peers.runner(case, count, effort.calls)
    seconds = best_seconds(runs, effort.rounds)
    return {name: total / (count * effort.calls) for name, total in seconds.items()}


def copy_bandwidth(effort):
    """Bytes read and written in a second."""
    x = jax.numpy.ones(effort.spread_bytes, np.float32)
    negated = jax.jit(jax.numpy.negative)
    runs = {"copy": lambda: [negated(x) for _ in range(effort.calls)]}
    return 2 * x.nbytes * effort.calls / best_seconds(runs, effort.rounds)["copy"]


def measure(case, timed, effort, deadline):
    if time.monotonic() > deadline:
        return Result(case, "not run: out of time")
    try:
        result = check(case, effort)
        if timed and not result.fault:
            result.seconds = time_case(case, effort)
    except Exception as error:  # one broken kernel must not cost the figures of the others
        return Result(case, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    return result


def describe(result, bandwidth):
    times = [result.seconds.get(name) for name in ("kernel", "XLA", "PyTorch")]
    cells = [str(result.case), result.fault or "pass", f"{result.error:.2f}"]
    cells += ["" if seconds is None else f"{1e6 * seconds:.1f}" for seconds in times]
    cells.append(f"{result.traffic / times[0] / bandwidth:.0%}" if result.seconds else "")
    return f"| {' | '.join(cells)} |"


def proven(results):
    """The kernels that passed every check, and were at least as fast as XLA at every size."""
    timed = {r.case.kernel for r in results if r.seconds}
    failed = {r.case.kernel for r in results if r.fault}
    slow = {r.case.kernel for r in results if r.seconds and r.seconds["kernel"] > r.seconds["XLA"]}
    return sorted(timed - failed - slow)


def recorded_run(results):
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "kernels": proven(results),
        "seconds": {str(result.case): result.seconds for result in results if result.seconds},
    }


def record(results, generation):
    recorded = json.loads(dispatch.RECORDED.read_text())
    recorded["runs"][generation] = recorded_run(results)
    write_json(dispatch.RECORDED, recorded)


def run(checked, timed, effort):
    from tools.support import kernel_peers

    measured = partial(measure, effort=effort, deadline=time.monotonic() + LAST_START_SECONDS)
    bandwidth, results = copy_bandwidth(effort), []
    print(f"{jax.devices()[0].device_kind}; {describe_machine(*kernel_peers.available())}")
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. Times include the gradient, if any.\n")
    print("| Case | Checks | Error / allowed | Kernel, µs | XLA, µs | PyTorch, µs | Of copy |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for cases in (checked, timed):
        for case in cases:
            results.append(measured(case, cases is timed))
            print(describe(results[-1], bandwidth), flush=True)
    return results


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--record", action="store_true", help="let auto pick the kernels that won")
    mode.add_argument("--rehearse", action="store_true", help="interpret tiny cases on a CPU")
    options = parser.parse_args(args)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory for PyTorch
    if options.rehearse:
        print("A rehearsal in the interpreter. Its times say nothing about a GPU.")
        with dispatch.stand_in("interpret"):
            results = run([], kernel_cases.tiny_cases(), Effort(1, 1, 1, 16))
    else:
        try:
            dispatch.picks_kernel("any", "pallas")
        except CmfjaxError as error:
            parser.error(f"{error}. Without a GPU, use --rehearse")
        results = run(edge_cases(), timed_cases(), Effort())
        print(f"\nCorrect, and at least as fast as XLA: {', '.join(proven(results)) or 'none'}")
        if options.record:
            record(results, dispatch.capability())
    return int(any(result.fault for result in results))


if __name__ == "__main__":
    sys.exit(main())
