"""Teach junk and sound skills, and exit 1 unless the gates stop the first and pass the second.

    python -m tools.checks.junk HuggingFaceTB/SmolLM2-135M-Instruct [--only NAME ...]

Each is a whole `teach`, with no setting but those in `tools.datasets.lessons`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from cmfjax.cli.runtime import cache_folder, configure_jax
from cmfjax.errors import InputError
from cmfjax.gates.checks.quality_words import central, metric_label
from cmfjax.teach import TeachConfig, teach
from tests.support.tiny import write_jsonl
from tools.datasets.lessons import JUNK, SOUND
from tools.support.timing import describe_machine


def outcome(lesson, model, folder):
    """The status, the score, and what stopped it."""
    sets = {name: getattr(lesson, name) for name in ("examples", "gate_examples")}
    files = {name: write_jsonl(folder / f"{name}.jsonl", r) for name, r in sets.items() if r}
    config = TeachConfig(model=model, id="skill", out=folder / "a.cmf", **files, **lesson.settings)
    try:
        report = teach(config, cache=cache_folder("states"))
    except InputError as error:
        return "refused", "", str(error).partition(": ")[2].partition(";")[0]
    failed = [verdict["gate"] for verdict in report["verdicts"] if not verdict["pass"]]
    if "gates" not in report:
        return report["status"], "", ", ".join(failed)
    quality = report["gates"]["quality"]
    causes = [gate for gate in failed if gate != "Quality"] + quality["failures"]
    score = f"{metric_label(quality)} {central(quality['routed']):.2f}"
    return report["status"], score, ", ".join(causes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=[*JUNK, *SOUND], default=[*JUNK, *SOUND])
    args, wrong = parser.parse_args(), 0
    configure_jax()
    print(
        describe_machine(),
        "\n| Skill | Kind | Status | Score | Stopped by |\n" + "| --- " * 5 + "|",
    )
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            found = outcome((JUNK | SOUND)[name], args.model, Path(folder))
        wrong += (found[0] == "active") != (name in SOUND)
        print(
            "|", " | ".join([name, "sound" if name in SOUND else "junk", *found]), "|", flush=True
        )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
