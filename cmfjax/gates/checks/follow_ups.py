"""The part of the recall gate for conversations: follow-ups stay, and a new subject leaves."""

from itertools import cycle

from cmfjax._io.files import Json
from cmfjax._numeric.stats import proportion, upper95
from cmfjax.data.conversations import with_text
from cmfjax.data.rows import distinct, shuffled
from cmfjax.gates.gate import Trial
from cmfjax.routing.fitting.follow_ups import continuing

MIN_STAYING, MOST_STRAYING = 0.9, 0.1
_NEW_SUBJECTS = 300


def measure_follow_ups(trial: Trial) -> Json | None:
    """None for a skill with no rule for follow-ups, or with no held-out conversation to try."""
    lanes, skill = trial.candidate, trial.skill
    if skill not in lanes.follow_ups:
        return None
    held = [
        row.request for row in continuing(lanes, skill, [*trial.own.rows, *trial.conversations])
    ]
    if not held:
        return None
    subjects = shuffled(distinct(trial.general.rows))[:_NEW_SUBJECTS]
    changed = [with_text(chat, row.prompt) for chat, row in zip(cycle(held), subjects)]
    stayed, strayed = (
        sum(decision.skill == skill for decision in lanes.decide(requests))
        for requests in (held, changed)
    )
    bound = upper95(strayed, len(changed))
    return {
        "stayed": proportion(stayed, len(held)),
        "left": proportion(len(changed) - strayed, len(changed)),
        "strayed_upper95": bound,
        "pass": stayed >= MIN_STAYING * len(held) and bound <= MOST_STRAYING,
    }


def describe_follow_ups(report: Json) -> str:
    stayed, left = (f"{report[key]['count']} of {report[key]['n']}" for key in ("stayed", "left"))
    return (
        f"{stayed} follow-ups stay (needs {MIN_STAYING}), and {left} changes of subject leave "
        f"(at most {report['strayed_upper95']:.3f} do not; the limit is {MOST_STRAYING})"
    )
