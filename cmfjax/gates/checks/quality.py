"""The quality gate: a user's answers are right, and beat those that need no learning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cmfjax._io.files import Json
from cmfjax._io.progress import Progress, silent
from cmfjax._io.remote import Remote
from cmfjax._numeric.stats import mean_interval, proportion
from cmfjax.cmf.kinds import LABELS, kind_of
from cmfjax.data import Row, responses
from cmfjax.data.conversations import earlier_messages
from cmfjax.data.families import copies_of, one_of_each_family
from cmfjax.data.labelling import Labelling
from cmfjax.data.rows import distinct_requests, shuffled
from cmfjax.errors import InputError
from cmfjax.gates.checks import quality_words
from cmfjax.gates.checks.answers import Answer, answer_all, losses
from cmfjax.gates.checks.baselines import baseline_answers, tidied
from cmfjax.gates.checks.by_label import by_label, weak_labels
from cmfjax.gates.checks.comparing import asked, estimate, is_clear, paired, shortfalls
from cmfjax.gates.checks.endpoint import endpoint_answers
from cmfjax.gates.checks.scorers import Chrf, ExactMatch, Scorer, choose_scorer
from cmfjax.gates.checks.succession import Side, compare_versions
from cmfjax.gates.checks.values import values_of
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.gates.gate import Gate, Metric, Sample, Trial
from cmfjax.gates.leakage import refuse_leaks
from cmfjax.routing import Decision, Lanes
from cmfjax.routing.labels.skill import labelling_of

_LOSS_MARGIN, _MOST_UNFINISHED, _LEAST_OF_A_LABEL = 0.1, 0.1, 0.5
_LEAST_VALUES, _FEWEST_WITH_VALUES = 0.5, 3
BACKBONE_TOKENS, _FEWEST_ASKED, _REPLY_ROOM = 8192, 30, 8
_NOT_ASKED = Answer("")


class Quality(Gate):
    name, title, command, needs_responses = "quality", "Quality", "quality-eval", True

    def measure(self, trial: Trial) -> Json:
        return _measure(trial)

    def wrote(self, report: Json) -> bool:
        return "quality_of" in report

    def describe(self, report: Json) -> str:
        return quality_words.describe(report)

    def advise(self, report: Json) -> str:
        return quality_words.advise(report)

    def overrides(self, report: Json) -> Json:
        found = report.get("overrides")
        return found if isinstance(found, dict) else {}


def quality_eval(
    lanes: Lanes,
    rows: Sequence[Row],
    skill_id: str,
    *,
    metric: str | Metric = "auto",
    previous: str | None = None,
    min_score: float | None = None,
    train_rows: Sequence[Row] = (),
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    progress: Progress = silent,
) -> Json:
    """Generate answers to `rows`, with the router choosing the lane. The verdict is `gate.pass`.

    They must clearly beat the backbone's answers and those that need no learning. Near copies count
    once. A skill in quarantine is routed as it would be once active; one that the router does not
    rank yet is pinned.

    Args:
        metric: `auto`, `labels`, `exact_match`, `json`, `chrf`, `loss`, or a function
            `(answer, row)` whose higher scores are better, or its name as `module:function`.
        previous: An earlier version. The skill must not be clearly worse, and `worse` lists the
            examples on which it is.
        min_score: The least routed score. By default 0.5 where answers are right or wrong.
        train_rows: The training examples, for the nearest example's score and TF-IDF's. Rows that
            are near copies of one are left out.
        endpoint: The URL of an OpenAI-compatible server, whose answers are judged in place of the
            skill's. Such a report cannot activate anything.
    """
    if skill_id not in lanes.policy.candidates:
        lanes = lanes.with_quarantine
    own = Sample(lanes, rows, progress=progress)
    trial = Trial(own, own, skill_id, lanes, metric=metric, previous=previous)
    remote = Remote.of("endpoint", endpoint, endpoint_model)
    if remote and (metric == "loss" or previous):
        raise InputError("an endpoint gives only answers, so it has no loss and no earlier version")
    return _measure(replace(trial, min_score=min_score, train_rows=train_rows), remote)


def _measure(trial: Trial, remote: Remote | None = None) -> Json:
    lanes, skill, given = trial.candidate, trial.skill, trial.own.rows
    if not given or not all(row.response for row in given):
        raise InputError("the quality gate needs examples, each with a response")
    if Quality.name not in kind_of(lanes.file.skill(skill)).gates:
        raise InputError(f"{skill!r} is a table or grown experts, which have no quality gate")
    copies = {*copies_of(trial.train_rows, given)}
    if not (rows := one_of_each_family(distinct_requests(r for r in given if r not in copies))):
        raise InputError("each example is a near copy of one that was taught; give new ones")
    judged, known = [*map(responses.without_thinking, rows)], trial.train_rows
    metric, labelling = trial.metric, None
    if head := lanes.file.skill(skill).get("labels"):
        if metric == "loss":
            raise InputError(f"{skill!r} is a label skill, which writes no tokens and has no loss")
        labelling = labelling_of(head)
        judged, known = tidied(judged, labelling), tidied(known, labelling)
        if metric == "auto" and (labelling.separator or not responses.is_json(judged)):
            metric = ExactMatch.name
    elif known and responses.is_closed_set(known):
        labelling = Labelling(tuple(sorted({*responses.answers(known)})))
    scorer = choose_scorer(metric, judged)
    checked = trial.trust_sidecar and refuse_leaks(lanes.file, given, None)
    if remote:
        remote, answers = _remote_answers(trial, rows, scorer, remote)
        targets = [skill] * len(rows)
    else:
        answers, targets = _all_answers(trial, rows, scorer)
    # The commonest answer is the gate's own, which no constant can beat.
    cheap = baseline_answers(known, judged, labelling) | baseline_answers((), judged, labelling)
    if not scorer.binary:
        # A vague text that fits every prompt a little can beat all other baselines.
        cheap["other_prompt"] = _moved([answer.text for answer in answers["skill"]], rows)
    cheap["expected"] = responses.answers(judged)
    answers |= {side: [*map(Answer, texts)] for side, texts in cheap.items()}
    if head and labelling and trial.previous:
        answers["previous"] = [Answer(labelling.tidy(a.text)) for a in answers["previous"]]
    scores = {
        side: np.array(
            [
                np.nan if a is _NOT_ASKED else scorer.score(a.text, row)
                for a, row in zip(found, judged, strict=True)
            ]
        )
        for side, found in answers.items()
    }
    figures = {side: estimate(asked(values), scorer.binary) for side, values in scores.items()}
    report: Json = {
        side: figures[side]
        for side in ("routed", "skill", "backbone", "previous")
        if side in figures
    }
    report["baselines"] = {
        side: figures[side] for side in quality_words.BASELINES if side in figures
    }
    routed = [answer.text for answer in answers["routed"]]
    report |= scorer.details(routed, judged)
    report |= by_label(routed, cheap["expected"], labelling) if labelling else {}
    report |= paired(asked(scores["skill"] - scores["backbone"]), scorer.binary)
    if scorer.binary:
        report["routed_exact_match"] = figures["routed"]["rate"]

    # A user's metric that only says right or wrong has the same least score as ours.
    is_verdict = all(np.isin(asked(own), (0, 1)).all() for own in scores.values())
    usual = ExactMatch.min_score if is_verdict else scorer.min_score
    least = usual if trial.min_score is None else trial.min_score
    is_closed = labelling is not None or responses.repeats_often(judged)
    failures = list(shortfalls(scores, scorer, least, is_closed))
    overrides: Json = {"min_score": least} if (least or 0) < (usual or 0) else {}
    if isinstance(scorer, Chrf):
        failures += _judge_text(report, judged, answers, least)
        if "values" not in failures and report.get("values", {}).get("rate", 1) < _LEAST_VALUES:
            overrides["min_score"] = least
    if "by_label" in report and least is not None:
        report["weak_labels"] = weak_labels(report["by_label"], min(least, _LEAST_OF_A_LABEL))
        failures += ["label"] * bool(report["weak_labels"])
    if remote:
        report["endpoint"] = {"url": remote.url, "model": remote.model}
    elif head:
        failures += _judge_head(report, trial, rows, scores, targets, scorer.binary)
    elif isinstance(scorer, Chrf) or trial.metric == "loss":
        failures += _judge_loss(report, trial, rows)

    def listed(index: int, before: str) -> Json:
        row = rows[index]
        return {
            "line": row.line,
            "earlier": [message._asdict() for message in earlier_messages(row.request)],
            "prompt": row.prompt,
            "expected": judged[index].response,
            "before": answers[before][index].text,
            "after": answers["skill"][index].text,
            "score_before": float(scores[before][index]),
            "score_after": float(scores["skill"][index]),
            "target": targets[index],
            "score_routed": float(scores["routed"][index]),
        }

    if trial.previous:
        gains = scores["skill"] - scores["previous"]
        report["worse"] = [listed(i, "previous") for i in np.argsort(gains) if gains[i] < 0]
        report["better"] = int((gains > 0).sum())
        if is_clear(-gains, scorer.binary):
            failures += ["previous"] * (not trial.allow_worse)
            overrides |= {"allow_worse": True} if trial.allow_worse else {}
    if trial.previous and trial.grown is not None:
        report["succession"] = _succession(
            trial, rows, answers, scorer, labelling if head else None
        )
        failures += ["succession"] * (not report["succession"]["pass"])
    name = "loss" if trial.metric == "loss" else scorer.name
    return report | {
        "status": "measured",
        "quality_of": skill,
        "kind": kind_of(lanes.file.skill(skill)).name,
        "metric": name,
        "answer_metric": scorer.name,
        "n": len(rows),
        "near_copies": len(given) - len(rows),
        "router_chose": not remote and skill in lanes.policy.candidates,
        "min_score": least,
        "overrides": overrides,
        "failures": failures,
        "gate": {"metric": name, "pass": not failures},
        "reuse_checked": checked,
        "fingerprint": None if remote else fingerprint(lanes.file),
        "rows": [listed(index, "backbone") for index in range(len(rows))],
    }


def _succession(
    trial: Trial,
    rows: Sequence[Row],
    answers: Mapping[str, list[Answer]],
    scorer: Scorer,
    labelling: Labelling | None,
) -> Json:
    """The older version is routed as it is in service, by the earlier file."""
    copies = {*copies_of(trial.train_rows, trial.grown or ())}
    grown = one_of_each_family([row for row in trial.grown or () if row not in copies])
    judged = [*map(responses.without_thinking, (*rows, *grown))]
    judged = tidied(judged, labelling) if labelling else judged

    def side(lanes: Lanes, lane: str | None, known: list[Answer]) -> Side:
        texts = [a.text for a in known + (_answers(trial, lane, grown, scorer) if grown else [])]
        texts = [*map(labelling.tidy, texts)] if labelling else texts
        decisions = lanes.decide([row.request for row in judged])
        scores = np.array([*map(scorer.score, texts, judged)], float)
        return Side(texts, scores, np.array([decision.skill == lane for decision in decisions]))

    old = side(trial.reference, trial.previous, answers["previous"])
    return compare_versions(judged, old, side(trial.candidate, trial.skill, answers["skill"]))


def _answers(trial: Trial, lane: str | None, rows: Sequence[Row], scorer: Scorer) -> list[Answer]:
    def report(_: str, done: int, total: int) -> None:
        trial.own.progress(f"Quality: the answers of {lane or 'the backbone'}", done, total)

    if lane and kind_of(trial.candidate.file.skill(lane)) is LABELS:
        return [Answer(d.choice.label) for d in _pinned(trial, lane, rows) if d.choice]
    return answer_all(trial.candidate.lane(lane), rows, scorer, report, give_up=lane is None)


def _judge_text(
    report: Json, rows: Sequence[Row], answers: Mapping[str, list[Answer]], least: float | None
) -> Iterator[str]:
    """This and the next two add their figures to `report`, and give the rules that failed."""
    pairs = zip(rows, values_of(rows), answers["routed"], strict=True)
    right = {row: values.are_right(answer.text) for row, values, answer in pairs if values}
    if len(right) >= _FEWEST_WITH_VALUES:
        report["values"] = proportion(sum(right.values()), len(right))
        report["wrong_values"] = [row.line for row in right if not right[row]]
        enough = _LEAST_VALUES if least is None else min(least, _LEAST_VALUES)
        yield from ["values"] * (report["values"]["rate"] < enough)
    unfinished = sum(answer.loops or not answer.stopped for answer in answers["skill"])
    report["unfinished"] = proportion(unfinished, len(rows))
    if unfinished > _MOST_UNFINISHED * len(rows):
        yield "unfinished"


def _judge_head(
    report: Json,
    trial: Trial,
    rows: Sequence[Row],
    scores: Mapping[str, np.ndarray],
    targets: Sequence[str],
    binary: bool,
) -> Iterator[str]:
    if "tfidf" in scores and is_clear(scores["tfidf"] - scores["skill"], binary):
        yield "tfidf"
    answered = scores["skill"][[target == trial.skill for target in targets]] == 1
    report["precision"] = proportion(int(answered.sum()), len(answered))
    report["min_precision"] = trial.candidate.file.skill(trial.skill)["labels"].get("min_precision")
    if report["min_precision"] and not report["precision"]["rate"] >= report["min_precision"]:
        yield "precision"
    confidences = [d.choice.confidence for d in _pinned(trial, trial.skill, rows) if d.choice]
    report["coverage_curve"] = _coverage_curve(confidences, scores["skill"] == 1)


def _judge_loss(report: Json, trial: Trial, rows: Sequence[Row]) -> Iterator[str]:
    sides = {"backbone": None, "skill": trial.skill}
    sides |= {"previous": trial.previous} if trial.previous else {}
    by_side = {side: losses(trial.candidate.lane(name), rows) for side, name in sides.items()}
    report["loss"] = {side: mean_interval(values) for side, values in by_side.items()}
    gains = by_side["backbone"] - by_side["skill"]
    if not (is_clear(gains, False) and gains.mean() >= _LOSS_MARGIN * by_side["backbone"].mean()):
        yield "loss"
    if trial.metric == "loss":
        report |= report["loss"] | {"improvement": mean_interval(gains)}


def _all_answers(
    trial: Trial, rows: Sequence[Row], scorer: Scorer
) -> tuple[dict[str, list[Answer]], list[str]]:
    """The answers of each side, and the lane that the router picks for each row."""
    lanes = trial.candidate

    def of(lane: str | None, some: Sequence[Row] = rows) -> list[Answer]:
        return _answers(trial, lane, some, scorer)

    is_labels = kind_of(lanes.file.skill(trial.skill)) is LABELS
    answers = {"skill": of(trial.skill), "backbone": _backbone_answers(trial, rows, scorer)}
    picks: list[str | None] = [trial.skill] * len(rows)
    if trial.skill in lanes.policy.candidates:
        decided = dict(zip(trial.own.rows, trial.own.decisions, strict=True))
        picks = [decided[row].skill for row in rows]
    # Another skill's answer earns this one nothing, and a label that was declined is no label.
    by_lane: dict[str | None, list[Answer]] = {trial.skill: answers["skill"]}
    by_lane |= {} if is_labels else {None: answers["backbone"]}
    answers["routed"] = [by_lane[p][i] if p in by_lane else Answer("") for i, p in enumerate(picks)]
    if trial.previous:
        answers["previous"] = of(trial.previous)
    return answers, [pick or "backbone" for pick in picks]


def _backbone_answers(trial: Trial, rows: Sequence[Row], scorer: Scorer) -> list[Answer]:
    answer = partial(_answers, trial, None, scorer=scorer)
    is_labels = kind_of(trial.candidate.file.skill(trial.skill)) is LABELS
    return _sampled(trial.candidate, rows, answer) if is_labels else answer(rows)


def _remote_answers(
    trial: Trial, rows: Sequence[Row], scorer: Scorer, remote: Remote
) -> tuple[Remote, dict[str, list[Answer]]]:
    longest = max(len(trial.candidate.frame.encode(row.response or "")) for row in rows)
    remote, found = endpoint_answers(remote, rows, 2 * scorer.room(longest), trial.own.progress)
    backbone = _backbone_answers(trial, rows, scorer)
    return remote, {"skill": found, "backbone": backbone, "routed": found}


def _moved(answers: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Each row gets the answer to another, whatever order the file has."""
    order = sorted(range(len(rows)), key=lambda index: rows[index].digest)
    source = dict(zip(order, np.roll(order, len(rows) // 2), strict=True))
    return [answers[source[index]] for index in range(len(rows))]


def _sampled(
    lanes: Lanes, rows: Sequence[Row], answer: Callable[[Sequence[Row]], list[Answer]]
) -> list[Answer]:
    """The backbone's answers to a label skill's rows, which may be many and of any length.

    It is asked an even sample, against which a clear lead is only harder to show. A message that
    does not fit its context gets no answer, as it would get none in service.
    """
    room, found, sample, tokens = lanes.config.max_positions - _REPLY_ROOM, {}, [], 0
    for row in shuffled(rows):
        if len(lanes.frame.encode_prompt(row.request)) > room:
            found[row] = Answer("")
            continue
        sample.append(row)
        tokens += len(lanes.frame.encode_plain(row.prompt))
        if tokens > BACKBONE_TOKENS and len(sample) >= _FEWEST_ASKED:
            break
    found |= zip(sample, answer(sample) if sample else (), strict=True)
    return [found.get(row, _NOT_ASKED) for row in rows]


def _pinned(trial: Trial, skill: str, rows: Sequence[Row]) -> list[Decision]:
    """A label skill's choices. Those that routing has made already are not made again."""
    routed = skill == trial.skill and skill in trial.candidate.policy.candidates
    decided = zip(trial.own.rows, trial.own.decisions, strict=True) if routed else ()
    known = {row: d for row, d in decided if d.skill == skill}
    rest = [row for row in rows if row not in known]
    known |= zip(rest, trial.candidate.decide([row.request for row in rest], skill), strict=True)
    return [known[row] for row in rows]


def _coverage_curve(confidences: Sequence[float], right: np.ndarray) -> Json:
    """Precision among the most confident answers, at up to 50 shares of them."""
    hits = np.cumsum(right[np.argsort(confidences)[::-1]])
    counts = np.unique(np.linspace(1, len(hits), 50).astype(int))
    return {
        "coverage": (counts / len(hits)).tolist(),
        "precision": (hits[counts - 1] / counts).tolist(),
    }
