"""The report of a run: JSON, and one HTML page that needs nothing else."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from cmfjax._io.files import Json, model_stem, publish, write_json
from cmfjax.gates.checks import quality_words

_ANSWERS_SHOWN = 10


def report_paths(out: Path) -> tuple[Path, Path]:
    stem = model_stem(out)
    return out.with_name(f"{stem}.report.html"), out.with_name(f"{stem}.report.json")


def write_report(report: Json, out: Path) -> None:
    page, data = report_paths(out)
    write_json(data, report)
    with publish(page) as stream:
        stream.write(render(report).encode())


def render(report: Json) -> str:
    import jinja2

    from cmfjax.teach.report import plots  # matplotlib is slow to import

    figures, answers = {}, []
    if training := report["training"]:
        figures["training"] = plots.training_figure(training)
        if training.get("calibration"):
            figures["calibration"] = plots.calibration_figure(training)
    if gates := report.get("gates"):
        figures["router"] = plots.router_figure(gates["g3_false_accepts"], gates["g3_recall"])
        answers = gates["quality"]["rows"]
        if "coverage_curve" in gates["quality"]:
            figures["coverage"] = plots.coverage_figure(gates["quality"])
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        figures=figures,
        answers=answers[:: max(len(answers) // _ANSWERS_SHOWN, 1)][:_ANSWERS_SHOWN],
        mistakes=sorted(
            (r for r in answers if r["score_routed"] < 1), key=lambda r: r["score_routed"]
        ),
        difference=difference,
        words=quality_words,
    )


def difference(expected: str, answer: str) -> Iterator[tuple[str, str]]:
    """Pieces of text, each `same`, `missing` from the answer or `extra` in it."""
    wanted, given = (re.findall(r"\w+|\W", text) for text in (expected, answer))
    for change, a, b, c, d in difflib.SequenceMatcher(None, wanted, given, False).get_opcodes():
        if change == "equal":
            yield "same", "".join(wanted[a:b])
        else:
            yield from (("missing", "".join(wanted[a:b])), ("extra", "".join(given[c:d])))
