"""One round: choose from the log, teach the next version, and let the gates decide."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cmfjax._io.files import Json, StrPath, refuse_existing
from cmfjax._io.progress import Progress, silent
from cmfjax.data.authors import FROM_TRAFFIC, count_authors, describe_authors
from cmfjax.data.traffic import read_traffic
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.gates.gate import Metric
from cmfjax.improve.choosing import LEFT_OUT, Choice, choose
from cmfjax.improve.review import reviewed
from cmfjax.improve.subject import Subject
from cmfjax.improve.views import select_rows
from cmfjax.skills.labels.declining import ImpreciseError
from cmfjax.teach import TeachConfig
from cmfjax.teach.material import Material
from cmfjax.teach.pipeline import teach_on
from cmfjax.teach.preparation import OWN_METRIC

MOST_ROWS = 8000


class NoNextVersionError(CmfjaxError):
    """The log holds nothing new to learn, or answers too inconsistent for the skill's precision."""


def improve(
    file: StrPath,
    skill: str,
    log: StrPath,
    out: StrPath,
    *,
    review: StrPath | None = None,
    examples: StrPath | None = None,
    metric: str | Metric | None = None,
    max_rows: int = MOST_ROWS,
    overwrite: bool = False,
    cache: StrPath | None = None,
    progress: Progress = silent,
    notify: Callable[[str], object] = lambda line: None,
) -> Json:
    """Write `out`, which is `file` with the next version of `skill`. Returns `teach`'s report.

    That version is in service only if `pass`. Otherwise `out` routes and answers as `file` does.

    Args:
        review: A sheet from `write_review`, which a person has filled in.
        examples: What the skill was taught, if its sidecar is too old to hold that.
        metric: Needed if the skill was gated by a function of your own.
        max_rows: Of traffic, to train on. The most trusted come first.
    """
    refuse_existing(out, overwrite, [log, review, examples])
    material, settings, about = _plan(file, skill, Path(log), review, examples, max_rows)
    notify(about["summary"])
    if metric is None and settings.get("metric") == OWN_METRIC:
        raise InputError(f"{skill!r} was gated by a metric of your own; pass it as --metric")
    settings |= {"metric": metric if isinstance(metric, str) else "auto"} if metric else {}
    own = {"model": str(file), "replace": skill, "examples": Path(log), "out": Path(out)}
    config, judge = TeachConfig.load(None, settings | own), metric if callable(metric) else None
    how = overwrite, False, cache, progress, notify
    try:
        return teach_on(material, config, judge, *how, {"traffic": about})
    except ImpreciseError:
        raise NoNextVersionError(
            f"no version that learns from {log} can keep a precision of {config.min_precision}, as "
            "its answers contradict each other or the first examples; check the feedback and the "
            "fallback"
        ) from None


def _plan(
    file: StrPath,
    skill: str,
    log: Path,
    review: StrPath | None,
    examples: StrPath | None,
    max_rows: int,
) -> tuple[Material, Json, Json]:
    """Apart from `improve`, so that this copy of the model is freed before training."""
    subject, exchanges = Subject.of(file, skill), read_traffic(log)
    earlier, settings = subject.lesson(examples)
    exchanges = reviewed(Path(review), exchanges) if review else exchanges
    choice = choose(subject, earlier, [*exchanges.values()])
    if not (choice.new and choice.learned):
        raise NoNextVersionError(
            f"{log} has nothing new for {subject.id} to learn, in {len(exchanges)} requests. "
            f"{_left_out(choice)}Send feedback, serve with --fallback, or pass --review"
        )
    train, roster = select_rows(subject.frame, choice.learned, choice.first, max_rows)
    learned = count_authors(row for row in train if row.by in FROM_TRAFFIC)
    summary = (
        f"Of {len(exchanges)} requests and earlier rounds, it learns {describe_authors(learned)}, "
        f"beside {len(choice.first)} of its first examples. {len(choice.grown)} are held out for "
        f"good. {_left_out(choice)}"
    )
    about = {
        "requests": len(exchanges),
        "learned": learned,
        "held_out": len(choice.grown),
        "left_out": dict(+choice.left_out),
        "roster": roster,
        "summary": summary.strip(),
    }
    return replace(earlier, train=train, grown=choice.grown), {**settings}, about


def _left_out(choice: Choice) -> str:
    counts = [f"{count} {LEFT_OUT[why]}" for why, count in (+choice.left_out).items()]
    return f"Left out: {', '.join(counts)}. " if counts else ""
