"""Running each part in a process of its own, which may crash or hang without harm to the others.

A part is a generator of `(name, function)`. Each function's result is written as soon as it is
known, so a part that is stopped keeps what it had found.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

_LOG_TAIL = 2000


@dataclass(frozen=True)
class Part:
    name: str
    function: str
    """As `module:name`. It is called in the folder that all parts share."""
    arguments: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)


def run_together(parts, folder, deadline):
    """Each part's outcome by name. Those still running at `deadline` are stopped."""
    with ExitStack() as stack:
        started = time.time()
        running = [_start(part, folder, stack) for part in parts]
        for process in running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        codes = [process.poll() for process in running]
    pairs = zip(parts, codes, strict=True)
    return {part.name: _outcome(folder, part.name, code, started) for part, code in pairs}


def findings_of(folder, name):
    path = Path(folder, f"{name}.jsonl")
    # After the last line break is at most half a line, of a part that was stopped.
    return dict(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else {}


def _start(part, folder, stack):
    command = [sys.executable, "-m", __spec__.name, part.name, part.function]
    search = [str(Path(__file__).parents[2]), *map(os.path.abspath, filter(None, sys.path))]
    with (folder / f"{part.name}.log").open("w") as log:
        process = subprocess.Popen(
            [*command, json.dumps(part.arguments)],
            cwd=folder,
            env=os.environ | part.environment | {"PYTHONPATH": os.pathsep.join(search)},
            stdout=log,
            stderr=log,
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _outcome(folder, name, code, started):
    findings, log = findings_of(folder, name), folder / f"{name}.log"
    faults = [key for key, found in findings.items() if found.get("pass") is False]
    fault = f"failed: {', '.join(faults)}" if faults else None
    if code != 0:
        fault = "ran out of time" if code is None else f"exited with status {code}"
    ended = time.time() if code is None else log.stat().st_mtime
    outcome = {"pass": not fault, "seconds": round(ended - started, 1), "findings": findings}
    if fault:
        outcome |= {"fault": fault, "log": log.read_text(errors="replace")[-_LOG_TAIL:]}
    return outcome


def _work(name, function, arguments):
    module, _, attribute = function.partition(":")
    with Path(f"{name}.jsonl").open("w") as lines:
        for key, find in getattr(import_module(module), attribute)(**json.loads(arguments)):
            try:
                found = find()
            except Exception as error:  # one broken measurement must not cost the next
                traceback.print_exc()
                found = {"pass": False, "error": f"{type(error).__name__}: {error}"[:500]}
            print(json.dumps([key, found]), file=lines, flush=True)
    print(f"Finished in {time.process_time():.1f} CPU seconds.", flush=True)


if __name__ == "__main__":
    _work(*sys.argv[1:])
