"""G2 and G3 through each program's own commands: two dumps, a comparison and a routing report."""

import json
import sys
import time
from functools import partial

from cmfjax.data.builtin import general_prompts

from .programs import output_of
from .table import Row


def _seconds(program, file, prompts, folder):
    start, given = time.perf_counter(), [file, "--prompts-jsonl", prompts]
    for route in ("backbone", "auto"):
        program("dump-logits", *given, "--tokens", 4, "--route", route, "--out", folder / route)
    program("logits-compare", folder / "backbone", folder / "auto")
    program("route-eval", *given, "--expect", "backbone")
    seconds = time.perf_counter() - start
    for dump in [*folder.glob("backbone*"), *folder.glob("auto*")]:
        dump.unlink()
    return seconds


def gates(bench):
    rows = sorted(general_prompts(), key=lambda row: row.digest)[: bench.args.gate_prompts]
    prompts = bench.folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": row.prompt}) + "\n" for row in rows))
    # Status 1 is a verdict on the file, and the work has been done all the same.
    cmfjax = partial(output_of, sys.executable, "-m", "cmfjax", allowed=(0, 1))
    ours, theirs = (
        _seconds(program, bench.args.taught, prompts, bench.folder)
        for program in (cmfjax, bench.cortiq)
    )
    yield Row(f"G2 and G3, {len(rows):,} prompts", ours, {"cortiq": theirs}, 3.0, "s")
