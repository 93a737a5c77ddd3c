"""G2 and G3 through each program's own commands: two dumps, a comparison and a routing report."""

import json
import subprocess
import sys
import time
from functools import partial

from cmfjax.data import read_prompts
from cmfjax.data.builtin import general_splits

from .programs import output_of
from .table import Row


def _seconds(program, file, prompts, folder, limit=None):
    """None if `program` has not finished after `limit` seconds."""
    start, given = time.perf_counter(), [file, "--prompts-jsonl", prompts]

    def run(*arguments):
        program(*arguments, timeout=limit and start + limit - time.perf_counter())

    try:
        for route in ("backbone", "auto"):
            run("dump-logits", *given, "--tokens", 4, "--route", route, "--out", folder / route)
        run("logits-compare", folder / "backbone", folder / "auto")
        run("route-eval", *given, "--expect", "backbone")
        return time.perf_counter() - start
    except subprocess.TimeoutExpired:
        return None
    finally:
        for dump in [*folder.glob("backbone*"), *folder.glob("auto*")]:
            dump.unlink()


def gates(bench):
    given = bench.args.general_gate
    unseen = read_prompts(given) if given else general_splits()["gate"]
    rows = sorted(unseen, key=lambda row: row.digest)[: bench.args.gate_prompts]
    prompts = bench.folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": row.prompt}) + "\n" for row in rows))
    # Status 1 is a verdict on the file, and the work has been done all the same.
    cmfjax = partial(output_of, sys.executable, "-m", "cmfjax", allowed=(0, 1))
    inputs, patience = (bench.args.taught, prompts, bench.folder), bench.args.gate_patience
    ours = _seconds(cmfjax, *inputs)
    limit = patience and patience * ours
    theirs = _seconds(bench.cortiq, *inputs, limit)
    work = f"G2 and G3, {len(rows):,} prompts"
    yield Row(work, ours, {"cortiq": theirs or limit}, "s", peers_stopped=theirs is None)
