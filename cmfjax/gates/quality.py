"""The quality gate: on held-out examples, the skill beats the backbone by more than chance."""

import statistics
from collections.abc import Sequence

import numpy as np

from cmfjax.data import Row
from cmfjax.data.rows import distinct
from cmfjax.errors import InputError
from cmfjax.files import Json
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.gates.leakage import refuse_leaks
from cmfjax.model import Model, generate
from cmfjax.model.teacher_forcing import score_replies
from cmfjax.packing import Example
from cmfjax.progress import Progress, silent
from cmfjax.routing import Lanes
from cmfjax.stats import lower95, mean_interval, proportion

METRICS = ("auto", "exact_match", "loss")
_SHOWN_FOR_FREE_TEXT, _SHOWN_TOKENS = 8, 64


def choose_metric(rows: Sequence[Row]) -> str:
    """Exact match for labels and short structured answers; loss for free text."""
    responses = [row.response or "" for row in rows]
    if len(set(responses)) <= len(responses) / 2:
        return "exact_match"
    sentences = sum(text.endswith((".", "!", "?", "。", "！", "？")) for text in responses)
    short = statistics.median(map(len, responses)) <= 80
    return "exact_match" if short and sentences < len(responses) / 2 else "loss"


def quality_eval(
    lanes: Lanes,
    rows: Sequence[Row],
    skill_id: str,
    *,
    metric: str = "auto",
    progress: Progress = silent,
) -> Json:
    """Score the skill and the backbone, each pinned, on `rows`. The verdict is `gate.pass`.

    The skill passes when the 95% interval of its advantage, paired by example, lies above zero.
    """
    if metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}; choose one of {', '.join(METRICS)}")
    if not rows or not all(row.response for row in rows):
        raise InputError("the quality gate needs examples, each with a response")
    if lanes.lookup.is_table(skill_id):
        raise InputError(
            f"{skill_id!r} is a table, whose answers are stored; it has no quality gate"
        )
    checked = refuse_leaks(lanes.file, rows, None)
    rows, frame = distinct(rows), lanes.frame
    metric = choose_metric(rows) if metric == "auto" else metric
    examples = [
        Example(frame.encode_prompt(r.prompt), frame.encode_reply(r.response or "")) for r in rows
    ]
    models = {"backbone": lanes.lane(), "skill": lanes.lane(skill_id)}
    judge = _by_exact_match if metric == "exact_match" else _by_loss
    scores, answers, passed = judge(models, rows, examples, progress)
    return scores | {
        "status": "measured",
        "quality_of": skill_id,
        "metric": metric,
        "n": len(rows),
        "gate": {"metric": metric, "pass": passed},
        "reuse_checked": checked,
        "fingerprint": fingerprint(lanes.file),
        "rows": [
            {
                "line": row.line,
                "prompt": row.prompt,
                "expected": row.response,
                "before": old,
                "after": new,
            }
            for row, old, new in zip(rows, answers["backbone"], answers["skill"], strict=False)
        ],
    }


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


def _by_exact_match(
    models: dict[str, Model], rows: Sequence[Row], examples: Sequence[Example], progress: Progress
) -> tuple[Json, dict[str, list[str]], bool]:
    # One token more than the longest answer needs, so that running on counts as wrong.
    answers = _answers(models, examples, max(len(e.reply) for e in examples) + 1, progress)
    wanted = [(row.response or "").strip() for row in rows]
    right = {
        name: np.array([a == w for a, w in zip(texts, wanted, strict=True)])
        for name, texts in answers.items()
    }
    gained = int((right["skill"] & ~right["backbone"]).sum())
    lost = int((right["backbone"] & ~right["skill"]).sum())
    scores: Json = {name: proportion(int(hits.sum()), len(rows)) for name, hits in right.items()}
    return scores | {"gained": gained, "lost": lost}, answers, lower95(gained, gained + lost) > 0.5


def _by_loss(
    models: dict[str, Model], rows: Sequence[Row], examples: Sequence[Example], progress: Progress
) -> tuple[Json, dict[str, list[str]], bool]:
    losses = {name: score_replies(model, examples).loss for name, model in models.items()}
    scores: Json = {name: mean_interval(values) for name, values in losses.items()}
    scores["improvement"] = mean_interval(losses["backbone"] - losses["skill"])
    answers = _answers(models, examples[:_SHOWN_FOR_FREE_TEXT], _SHOWN_TOKENS, progress)
    return scores, answers, scores["improvement"]["lower95"] > 0
