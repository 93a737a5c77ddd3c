"""The kernels' checks and times, as `tools.benchmarks.kernels` makes them."""

import math
from functools import partial

from cmfjax.cli.runtime import configure_jax
from cmfjax.kernels import dispatch
from tools.benchmarks import kernels as benchmark
from tools.support import kernel_cases

from .parts import findings_of

_REHEARSAL = benchmark.Effort(1, 1, 1, 16)


def _cases(group, rehearse):
    if rehearse:
        return [kernel_cases.router_case(1, 1, 1, 128)] if group == "sizes" else []
    return benchmark.edge_cases() if group == "edges" else benchmark.timed_cases()


def _check(case, effort):
    result = benchmark.check(case, effort)
    error = result.error if math.isfinite(result.error) else None
    return {"pass": not result.fault, "fault": result.fault, "error_over_allowed": error}


def check(group, rehearse):
    configure_jax()
    effort = _REHEARSAL if rehearse else benchmark.Effort()
    with dispatch.stand_in("interpret" if rehearse else None):
        for case in _cases(group, rehearse):
            yield str(case), partial(_check, case, effort)


def times(rehearse, record):
    """A kernel is proven only by checks that were made, so one that was cut short proves none."""
    configure_jax()
    effort, results = _REHEARSAL if rehearse else benchmark.Effort(), []

    def measure(result):
        result.fault = "its timing failed"
        result.seconds, result.fault = benchmark.time_case(result.case, effort), None
        return {"seconds": result.seconds}

    with dispatch.stand_in("interpret" if rehearse else None):
        for group in ("edges", "sizes"):
            checked = findings_of(".", f"kernel {group}")
            for case in _cases(group, rehearse):
                passed = checked.get(str(case), {}).get("pass")
                results.append(benchmark.Result(case, None if passed else "not passed"))
                if passed and group == "sizes":
                    yield str(case), partial(measure, results[-1])
    yield "for recorded.json", partial(benchmark.recorded_run, results)
    if record:
        benchmark.record(results, dispatch.capability())
