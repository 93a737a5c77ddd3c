"""The report of a run: JSON, and one HTML page that needs nothing else."""

from pathlib import Path

from cmfjax.files import Json, publish, write_json

_ANSWERS_SHOWN = 10


def report_paths(out: Path) -> tuple[Path, Path]:
    return out.with_name(f"{out.stem}.report.html"), out.with_name(f"{out.stem}.report.json")


def write_report(report: Json, out: Path) -> None:
    page, data = report_paths(out)
    write_json(data, report)
    with publish(page) as stream:
        stream.write(render(report).encode())


def render(report: Json) -> str:
    import jinja2

    from cmfjax.teach import plots  # matplotlib is slow to import

    figures, answers = {}, []
    if training := report["training"]:
        figures["training"] = plots.training_figure(training)
    if gates := report.get("gates"):
        figures["router"] = plots.router_figure(gates["g3_false_accepts"], gates["g3_recall"])
        answers = gates["quality"]["rows"]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        report=report,
        figures=figures,
        answers=answers[:: max(len(answers) // _ANSWERS_SHOWN, 1)][:_ANSWERS_SHOWN],
        mistakes=[row for row in answers if row["after"] != row["expected"]],
    )
