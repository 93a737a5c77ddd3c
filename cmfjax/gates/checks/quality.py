"""The quality gate: on held-out examples, the skill beats the backbone by more than chance."""

import math
import numbers
import statistics
from collections.abc import Sequence

import numpy as np

from cmfjax.cmf.kinds import kind_of
from cmfjax.data import Row
from cmfjax.data.conversations import earlier_messages
from cmfjax.data.rows import distinct_requests
from cmfjax.errors import InputError
from cmfjax.files import Json
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.gates.gate import Gate, Metric, Trial
from cmfjax.gates.leakage import refuse_leaks
from cmfjax.model import Model, generate
from cmfjax.model.inspect.teacher_forcing import score_replies
from cmfjax.packing import Example
from cmfjax.progress import Progress, silent
from cmfjax.routing import Lanes
from cmfjax.stats import lower95, mean_interval, proportion

METRICS = ("auto", "exact_match", "loss")
_SHOWN_FOR_FREE_TEXT, _FREE_TEXT_TOKENS = 8, 64


class Quality(Gate):
    name, title, command, needs_responses = "quality", "Quality", "quality-eval", True

    def measure(self, trial: Trial) -> Json:
        own = trial.own
        report = quality_eval(
            own.lanes,
            own.rows,
            trial.skill,
            metric=trial.metric,
            previous=trial.previous,
            progress=own.progress,
        )
        if report["metric"] == "exact_match":
            lane_of = dict(zip(own.rows, own.decisions, strict=True))
            right = (
                listed["score_after" if lane_of[row].skill == trial.skill else "score_before"]
                for row, listed in zip(distinct_requests(own.rows), report["rows"], strict=True)
            )
            report["routed_exact_match"] = sum(right) / report["n"]
        return report

    def wrote(self, report: Json) -> bool:
        return "quality_of" in report

    def describe(self, report: Json) -> str:
        skill, backbone = interval(report["skill"]), interval(report["backbone"])
        return f"{metric_label(report)} {skill}; backbone {backbone}"

    def advise(self, report: Json) -> str:
        return (
            "Train for more --steps or add examples. If answers can be right in several wordings, "
            "pass --metric loss."
        )


def metric_label(quality: Json) -> str:
    return quality["metric"].replace("exact_match", "exact match").removeprefix("custom:")


def interval(score: Json) -> str:
    key = "rate" if "rate" in score else "mean"
    if score["lower95"] is None:
        return f"{score[key]}"
    return f"{score[key]:.3f} ({score['lower95']:.3f} to {score['upper95']:.3f})"


def choose_metric(rows: Sequence[Row]) -> str:
    """Exact match for labels and short structured answers; loss for free text."""
    responses = [row.response or "" for row in rows]
    if len(set(responses)) <= len(responses) / 2:
        return "exact_match"
    sentences = sum(text.endswith((".", "!", "?", "。", "！", "？")) for text in responses)
    short = statistics.median(map(len, responses)) <= 80
    return "exact_match" if short and sentences < len(responses) / 2 else "loss"


def metric_name(metric: Metric) -> str:
    return f"custom:{getattr(metric, '__name__', type(metric).__name__)}"


def apply_metric(metric: Metric, answer: str, row: Row) -> float:
    score = metric(answer, row)
    if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
        raise InputError(f"{row.place}: the metric returned {score!r:.40}, not a finite number")
    return float(score)


def quality_eval(
    lanes: Lanes,
    rows: Sequence[Row],
    skill_id: str,
    *,
    metric: str | Metric = "auto",
    previous: str | None = None,
    progress: Progress = silent,
) -> Json:
    """Score the skill and the backbone, each pinned, on `rows`. The verdict is `gate.pass`.

    The skill passes when the 95% interval of its advantage, paired by example, lies above zero.

    Args:
        metric: `auto`, `exact_match`, `loss`, or a function `(answer, row)` whose higher scores
            are better.
        previous: Another skill to score. `worse` then lists the examples on which it did better.
    """
    if not callable(metric) and metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}; choose one of {', '.join(METRICS)}")
    if not rows or not all(row.response for row in rows):
        raise InputError("the quality gate needs examples, each with a response")
    if Quality.name not in kind_of(lanes.file.skill(skill_id)).gates:
        raise InputError(f"{skill_id!r} is a table or grown experts, which have no quality gate")
    checked = refuse_leaks(lanes.file, rows, None)
    rows = distinct_requests(rows)
    metric = choose_metric(rows) if metric == "auto" else metric
    name = metric_name(metric) if callable(metric) else metric
    models = {"backbone": lanes.lane(), "skill": lanes.lane(skill_id)}
    models |= {"previous": lanes.lane(previous)} if previous else {}
    scores, answers = _score(models, rows, metric, progress)
    summary, passed = _summarise(scores, name)

    def listed(index: int, before: str) -> Json:
        row, shown = rows[index], index < len(answers["skill"])
        return {
            "line": row.line,
            "earlier": [message._asdict() for message in earlier_messages(row.request)],
            "prompt": row.prompt,
            "expected": row.response,
            "before": answers[before][index] if shown else None,
            "after": answers["skill"][index] if shown else None,
            "score_before": float(scores[before][index]),
            "score_after": float(scores["skill"][index]),
        }

    if previous:
        gains = _gains(scores, name, "previous")
        summary["worse"] = [listed(i, "previous") for i in np.argsort(gains) if gains[i] < 0]
        summary["better"] = int((gains > 0).sum())
    return summary | {
        "status": "measured",
        "quality_of": skill_id,
        "metric": name,
        "n": len(rows),
        "gate": {"metric": name, "pass": passed},
        "reuse_checked": checked,
        "fingerprint": fingerprint(lanes.file),
        "rows": [listed(index, "backbone") for index in range(len(answers["skill"]))],
    }


def _score(
    models: dict[str, Model], rows: Sequence[Row], metric: str | Metric, progress: Progress
) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """By model: a score for each row, and the answers, which a loss needs only a few of."""
    frame = models["backbone"].frame
    examples = [
        Example(frame.encode_prompt(r.request), frame.encode_reply(r.response or "")) for r in rows
    ]
    if metric == "loss":
        losses = {name: score_replies(model, examples).loss for name, model in models.items()}
        shown = examples[:_SHOWN_FOR_FREE_TEXT]
        return losses, _answers(models, shown, _FREE_TEXT_TOKENS, progress)
    longest = max(len(example.reply) for example in examples)
    # An exact match gets one token more than it needs, so that running on counts as wrong.
    tokens = max(2 * longest, _FREE_TEXT_TOKENS) if callable(metric) else longest + 1
    answers = _answers(models, examples, tokens, progress)
    judge = metric if callable(metric) else _matches_exactly
    scores = {
        name: np.array([apply_metric(judge, *pair) for pair in zip(texts, rows, strict=True)])
        for name, texts in answers.items()
    }
    return scores, answers


def _matches_exactly(answer: str, row: Row) -> bool:
    return answer == (row.response or "").strip()


def _gains(scores: dict[str, np.ndarray], metric: str, other: str) -> np.ndarray:
    """For each example, by how much the skill beats `other`."""
    return (scores["skill"] - scores[other]) * (-1 if metric == "loss" else 1)


def _summarise(scores: dict[str, np.ndarray], metric: str) -> tuple[Json, bool]:
    gains = _gains(scores, metric, "backbone")
    if metric == "exact_match":
        gained, lost = int((gains > 0).sum()), int((gains < 0).sum())
        rates = {name: proportion(int(hits.sum()), len(hits)) for name, hits in scores.items()}
        return {**rates, "gained": gained, "lost": lost}, lower95(gained, gained + lost) > 0.5
    means = {name: mean_interval(values) for name, values in scores.items()}
    means["improvement"] = mean_interval(gains)
    return means, means["improvement"]["lower95"] > 0


def _answers(
    models: dict[str, Model], examples: Sequence[Example], tokens: int, progress: Progress
) -> dict[str, list[str]]:
    def of(name: str, model: Model) -> list[str]:
        def report(_: str, done: int, total: int) -> None:
            progress(f"Quality: the {name}'s answers", done, total)

        prompts = [example.prompt for example in examples]
        room = model.config.max_positions - max(map(len, prompts))
        replies = generate(model, prompts, min(tokens, room), progress=report)
        return [model.frame.decode(reply).strip() for reply in replies]

    return {name: of(name, model) for name, model in models.items()}
