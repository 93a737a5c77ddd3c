"""The part of the recall gate for context: a manner reaches the skill, and a task does not."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

from cmfjax._io.files import Json
from cmfjax._numeric.stats import proportion
from cmfjax.data import Conversation, Row, builtin
from cmfjax.data.conversations import as_conversation
from cmfjax.data.messages import Message
from cmfjax.gates.gate import Trial

_LEAST = 0.9


def measure_contexts(trial: Trial) -> Json | None:
    """On requests that the skill takes without that context. None if it has no contract."""
    lanes, skill = trial.candidate, trial.skill
    pairs = zip(trial.own.rows, trial.own.decisions, strict=True)
    taken = [as_conversation(row.request) for row, decision in pairs if decision.skill == skill]
    habits = lanes._loader.frame_of(skill).habits
    if not (taken and habits and lanes.file.skill(skill).get("prompt_contract")):
        return None

    def share(
        texts: Sequence[Row], add: Callable[[Conversation, str], Conversation], stay: bool
    ) -> Json:
        requests = [add(request, row.prompt) for request, row in zip(cycle(taken), texts)]
        return proportion(
            sum((d.skill == skill) == stay for d in lanes.decide(requests)), len(texts)
        )

    found = {
        "manners_stay": share(builtin.manners(), _under, stay=True),
        "tasks_leave": share(builtin.other_tasks(), _under, stay=False),
        "turns_leave": share(builtin.other_tasks(), _after, stay=False),
    }
    # Examples with all sorts of system prompts or turns declare that such requests are the skill's.
    declared = ["tasks_leave"] * habits.knows("") + ["turns_leave"] * ("turns" in habits.features)
    judged = (figure["rate"] for name, figure in found.items() if name not in declared)
    return found | {"declared": declared, "pass": min(judged) >= _LEAST}


def _under(request: Conversation, system: str) -> Conversation:
    return replace(request, earlier=(Message("system", system), *request.turns))


def _after(request: Conversation, text: str) -> Conversation:
    system = request.earlier[: request.system is not None]
    exchange = Message("user", text), Message("assistant", "All right.")
    return replace(request, earlier=(*system, *exchange, *request.turns))


def describe_contexts(report: Json) -> str:
    stay, tasks, turns = (
        f"{report[key]['count']} of {report[key]['n']}"
        for key in ("manners_stay", "tasks_leave", "turns_leave")
    )
    return (
        f"{stay} stay under a manner; under another task, {tasks} leave if it is a system prompt "
        f"and {turns} if it is an earlier turn"
    )
