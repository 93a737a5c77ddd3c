"""From a decision to a job. A skill that cannot give what a client demands does not take it."""

from collections.abc import Iterator
from dataclasses import replace

from cmfjax._io.files import Json
from cmfjax.data.conversations import Request, as_conversation, last_text, with_text
from cmfjax.data.messages import json_text
from cmfjax.engine.schemas import Voice, first_that_fits
from cmfjax.errors import InputError
from cmfjax.model.chat.demands import Demands
from cmfjax.model.loading import Loader
from cmfjax.routing.labels.skill import Choice
from cmfjax.routing.lookup.step import generation_text, stored_answer
from cmfjax.routing.policy import Decision
from cmfjax.routing.replies import Job


def honoured(loader: Loader, decision: Decision, demands: Demands) -> Decision:
    """`decision`, or the backbone's lane with the reason. A pinned lane stays."""
    if decision.skill is None or decision.pinned:
        return decision
    if (answer := _stored(loader, decision, demands)) is None:
        cause = _habitual_objection(loader, decision, demands)
    else:
        cause = _stored_objection(loader, answer, demands)
    if cause is None:
        return decision
    reason = f"{decision.skill} {cause}"
    return replace(decision, skill=None, reason=reason, choice=None, lookup=None)


def make_job(
    loader: Loader,
    request: Request,
    decision: Decision,
    demands: Demands,
    drop_unseen: bool,
    otherwise: str | None,
) -> Job:
    decision = honoured(loader, decision, demands)
    lane = _lane_of(decision)
    frame = loader.frame_of(lane)
    request = with_text(request, generation_text(decision, last_text(request)))
    if drop_unseen and frame.habits:
        request = frame.habits.trimmed(as_conversation(request))
    is_untaken = decision.skill is None and not decision.pinned
    if (answer := otherwise if is_untaken else _stored(loader, decision, demands)) is not None:
        if cause := _stored_objection(loader, answer, demands):
            raise InputError(f"{decision.skill or '--otherwise'} {cause}")
        return Job(decision, lane, frame, request, [], answer, demands)
    if demands.scores_prompt or (demands.bare and lane is None):
        ids = frame.with_bos(frame.encode(last_text(request)))
    elif demands.begun is not None:
        ids = frame.encode_begun(request, demands.begun)
    else:
        ids = frame.encode_prompt(request)
    return Job(decision, lane, frame, request, ids, None, demands)


def _lane_of(decision: Decision) -> str | None:
    return None if decision.lookup or decision.choice else decision.skill


def _stored(loader: Loader, decision: Decision, demands: Demands) -> str | None:
    """The answer of a label skill or a table. A label takes the form that a schema asks for."""
    if not (decision.skill and decision.choice):
        return stored_answer(decision)
    if demands.schema is None:
        return decision.choice.label
    forms = _label_forms(decision.choice, demands.schema)
    fitting = first_that_fits(Voice(loader.config, loader.frame), demands.schema, forms)
    return fitting or decision.choice.label


def _label_forms(choice: Choice, schema: Json) -> Iterator[str]:
    value = choice.label if choice.labels is None else [*choice.labels]
    listed = schema.get("properties")
    keys = [*listed] if isinstance(listed, dict) and listed else ["label"]
    others = [key for key in keys if key != "confidence"]
    # Beside other keys, one that merely takes any string may be meant for something else.
    own = [k for k in others if len(others) == 1 or k in ("label", "labels")]
    yield from [choice.label] * choice.label.startswith(("{", "["))
    for key in own:
        known = {key: value, "confidence": round(choice.confidence, 4)}
        yield json_text({name: known[name] for name in keys if name in known})
    yield json_text(value)


def _stored_objection(loader: Loader, answer: str, demands: Demands) -> str | None:
    voice, schema = Voice(loader.config, loader.frame), demands.schema
    causes = {
        "follow this schema": schema is not None and not first_that_fits(voice, schema, [answer]),
        "call a tool": demands.calls == "required",
        "continue a message": demands.begun is not None,
        "score a prompt": demands.scores_prompt,
    }
    return next((f"gives stored answers, which cannot {c}" for c in causes if causes[c]), None)


def _habitual_objection(loader: Loader, decision: Decision, demands: Demands) -> str | None:
    if (lane := _lane_of(decision)) is None:
        return None
    habits = loader.frame_of(lane).habits
    schema = (habits and habits.schema) or {}
    causes = {
        "only calls tools": demands.calls == "none"
        and schema.get("calls")
        and not (schema.get("json") or schema.get("text")),
        "never called that tool": demands.tool
        and habits
        and habits.tools
        and demands.tool not in schema.get("calls", habits.tools),
        "never continued a message": demands.begun is not None,
        "answers in its own frame, and so cannot score a bare prompt": demands.scores_prompt,
    }
    return next((cause for cause in causes if causes[cause]), None)
