"""A roster for supervised training: examples to learn, and anchors to keep."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from cmfjax.training.canaries import Canary
from cmfjax.training.strict.domain import Domain, Manifest
from cmfjax.training.strict.fields import digest, require
from cmfjax.training.strict.objective import (
    CanarySpec,
    Group,
    GroupKind,
    Objective,
    Task,
    Truth,
    frozen_coefficients,
)
from cmfjax.training.strict.roster import Roster, admit, pack_origins
from cmfjax.training.strict.rows import Origin, Row, TaskContent, Transition
from cmfjax.training.strict.topology import build_view
from cmfjax.training.strict.views import View

Pair = tuple[Sequence[int], Sequence[int]]
"""The tokens of a prompt and of its reply."""
_GOALS, _BLOCK_SIZE, _MASK_PERMILLE = 3, 4, 150


def build_roster(
    examples: Iterable[Pair],
    anchors: Iterable[Pair],
    *,
    pad_id: int = 0,
    mask_id: int = 0,
    retention: float = -0.2,
    drift: float = 15.0,
    seed: int = 0,
) -> Roster:
    """Admit `examples` as episodes, in order, and then `anchors`. A repeated pair counts once.

    Args:
        anchors: Two or more. Retention and drift are measured on the first. The first three
            reply tokens of the last are the goals, which the model may never lose.
        retention: The least change in one step in the share of that reply that is predicted.
        drift: The most that one step may move a log-probability, in nats.
        seed: Chooses the masked positions.
    """
    taught, kept = _distinct("examples", examples), _distinct("anchors", anchors)
    require(taught, "a roster needs at least one example")
    require(len(kept) >= 2, f"a roster needs two different anchors, and got {len(kept)}")
    question, reply = kept[-1]
    require(len(reply) >= _GOALS, f"the last anchor needs a reply of {_GOALS} tokens or more")
    texts = [*taught, *kept]
    content = digest(len(taught), *(digest(len(p), *p, *r) for p, r in texts))
    window = 2 * max(len(prompt) + len(reply) for prompt, reply in texts)
    domain = Domain(
        manifests=[Manifest(content, (2, 2 * len(texts), len(texts), 8 * window))],
        window=window,
        pad_id=pad_id,
        mask_id=mask_id,
        block_size=_BLOCK_SIZE,
        batch_size=1,
        mask_permille=_MASK_PERMILLE,
        training_seed=str(seed),
        mask_policy=digest(b"cmfjax.masks.v1"),
    )
    task, truth_tokens = _task(question, reply[:_GOALS])
    history, rerun = _origins(content)
    views = [_view(domain, *pair) for pair in texts]
    first_anchor, last = len(taught), len(texts) - 1
    rows = [Row.of(view, domain, origin=history) for view in views[:first_anchor]]
    rows += [Row.of(view, domain) for view in views[first_anchor:last]]
    rows.append(Row.of(views[last], domain, task_content=task.content))

    members = dict.fromkeys(GroupKind, range(first_anchor)) | {
        GroupKind.RETENTION_LANGUAGE: range(first_anchor, last),
        GroupKind.RETENTION_SYMBOLIC: range(last, last + 1),
    }
    goals = tuple(range(len(question) - 1, len(question) - 1 + _GOALS))
    objective = Objective(
        evaluator_min=0.0,
        evaluator_max=1.0,
        coefficients=frozen_coefficients(0.0, 1.0),
        cost_unit=digest(b"tokens"),
        cost_cap=window,
        truth_tokens=truth_tokens,
        groups=[Group(kind, ordinals, len(ordinals)) for kind, ordinals in members.items()],
        canaries=[
            CanarySpec(Canary.SYMBOLIC_UTILITY, last, 0.0, 1.0, obligations=goals),
            CanarySpec(Canary.RETAINED_BEHAVIOR, first_anchor, retention, 1.0),
            CanarySpec(Canary.LOGIT_DRIFT, first_anchor, 0.0, drift),
            CanarySpec(Canary.GOAL_CHAIN, last, 0.0, 0.0, obligations=goals),
            CanarySpec(Canary.RESOURCE_LIMITS, 0, 0.0, 1.0),
        ],
    )
    return replace(admit(rows, objective, domain, task), candidates=pack_origins([rerun]))


def _distinct(name: str, pairs: Iterable[Pair]) -> list[Pair]:
    unique: dict[Pair, None] = {}
    for index, (prompt, reply) in enumerate(pairs):
        require(len(prompt) and len(reply), f"{name}[{index}] has an empty prompt or reply")
        are_ids = all(hasattr(token, "__index__") and token >= 0 for token in (*prompt, *reply))
        require(are_ids, f"{name}[{index}] must be two sequences of token ids from 0 up")
        unique[tuple(map(int, prompt)), tuple(map(int, reply))] = None
    return list(unique)


def _view(domain: Domain, prompt: Sequence[int], reply: Sequence[int]) -> View:
    identity = digest(len(prompt), *prompt, *reply)
    view = build_view(domain, [*prompt, *reply], len(prompt), identity=identity)
    return replace(view, source_identity=identity)


def _task(question: Sequence[int], goals: Sequence[int]) -> tuple[Task, list[int]]:
    """The goals stand for truth values, and unused tokens for the values left over."""
    tokens = list(dict.fromkeys([*goals, *range(len(Truth))]))[: len(Truth)]
    content = TaskContent(digest(*question), digest(b"next tokens"), digest(*goals))
    identity = digest(content.query, content.theory_program, content.result)
    witness = (identity, content.query, content.theory_program, content.result, 1, 1)
    return Task(identity, content, [Truth(tokens.index(goal)) for goal in goals], witness), tokens


def _origins(content: bytes) -> tuple[Origin, Origin]:
    """Examples were never executed, so they share one origin, which names their content."""
    history = Origin(
        transition=Transition.PROPOSAL,
        lineage_instance=content,
        predecessor_instance=content,
        predecessor_word=0,
        predecessor_logical=content,
        predecessor_state=content,
        successor_instance=content,
        successor_word=3,
        successor_logical=content,
        successor_state=content,
        model_generation=0,
        stream_serial=0,
        family_id=0,
        proposal=0,
        model_geometry_digest=content,
        model_numerical_digest=content,
    )
    again = digest(content)
    return history, replace(history, predecessor_instance=again, successor_instance=again)
