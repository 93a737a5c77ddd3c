"""One of two hosts on the loopback address, which run `cmfjax teach` several times over.

    python -m tests.support.teach_worker CONFIG OUT PORT RANK

It prints how each attempt ended, as JSON.
"""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path
from unittest import mock

import jax

from cmfjax import cli
from cmfjax.errors import InputError
from cmfjax.skills.tuning import training
from cmfjax.teach import pipeline
from cmfjax.teach.work.replicas import require_same_outcome

CHECKPOINT_STEP, LAST_STEP = 28, 32


def attempt(*args, most_steps=None):
    steps, real_step = count(), training.train_step

    def train_step(*operands):
        if next(steps) == most_steps:
            raise KeyboardInterrupt
        return real_step(*operands)

    with (
        mock.patch.multiple(training, train_step=train_step, CHECKPOINT_EVERY=CHECKPOINT_STEP),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            cli.main([str(arg) for arg in args])
        except SystemExit as stopped:
            code = stopped.code
    return {"code": code, "out": out.getvalue(), "err": err.getvalue(), "steps": next(steps)}


def main(config, out, port, rank):
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_platforms", "cpu")
    teach, second = ["teach", config, "--out", out, "--shard-weights", "--json"], rank == "1"
    # A process joins once, and stays joined for the later attempts.
    joining = ["--coordinator", f"127.0.0.1:{port}", "--hosts", 2, "--host-index", rank]
    found = {
        "other seed": attempt(*teach, *joining, "--seed", rank),
        "missing file": attempt(*teach, *["--examples", "missing.jsonl"] * second),
        "interrupted": attempt(*teach, most_steps=LAST_STEP),
    }
    found["saved"] = sorted(path.name for path in Path(f"{out}.work").rglob("step-*"))

    def with_another_skill(done):
        done["gate"]["gates"]["quality"]["fingerprint"] = rank
        require_same_outcome(done)

    with mock.patch.object(pipeline, "require_same_outcome", with_another_skill):
        found["other skill"] = attempt(*teach)
    with mock.patch.object(pipeline, "write_report", side_effect=InputError("the disk is full")):
        found["full disk"] = attempt(*teach)
    found["finished"] = attempt(*teach)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
