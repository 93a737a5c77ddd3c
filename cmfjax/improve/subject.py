"""The skill that is to be improved: what it learned from, and which requests are its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cmfjax._io.files import Json, StrPath
from cmfjax.cmf.kinds import LABELS, LOOKUP, kind_of
from cmfjax.cmf.status import Status
from cmfjax.cmf.versions import first_version
from cmfjax.data import Row, read_examples
from cmfjax.data.conversations import as_conversation, user_turns
from cmfjax.data.labelling import Labelling
from cmfjax.engine.schemas import Constraint
from cmfjax.errors import InputError
from cmfjax.gates.gate import gate_lanes
from cmfjax.gates.leakage import unused_gate_rows
from cmfjax.gates.lifecycle.versions import current_version
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.habits import Habits
from cmfjax.model.nn.config import ModelConfig
from cmfjax.routing import Decision, Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.fitting.fit import evidence_for_refit, false_accept_bound
from cmfjax.routing.labels.skill import labelling_of
from cmfjax.teach.material import Material


@dataclass(frozen=True)
class Subject:
    lanes: Lanes
    id: str
    """Of the version in service."""

    @classmethod
    def of(cls, file: StrPath, skill: str) -> "Subject":
        lanes = gate_lanes(file)
        record = lanes.file.skill(current_version(lanes.file, skill))
        if kind_of(record) is LOOKUP or not Status.ACTIVE.holds(record):
            raise InputError(f"{record['id']!r} is a table or is not active, so it has no traffic")
        return cls(lanes, record["id"])

    @cached_property
    def evidence(self) -> Evidence:
        return evidence_for_refit(self.lanes.file, [self.id])

    def lesson(self, examples: StrPath | None) -> tuple[Material, Json]:
        """Its examples and settings. A sidecar from 0.2.0 or before has only the gate's."""
        if (stored := self.evidence.classes[self.id].lesson) is not None:
            if examples:
                raise InputError("the sidecar holds this skill's examples, so leave out --examples")
            return Material.from_json(stored), stored["settings"]
        gate = unused_gate_rows(self.evidence, self.id)
        if not (examples and gate and all(row.response for row in gate)):
            remedy = "pass them as --examples" if gate else "teach it again with --replace"
            raise InputError(f"the sidecar does not hold the examples of {self.id!r}; {remedy}")
        rows = read_examples(examples)
        whole, held = {row.digest: row for row in rows}, {row.digest for row in gate}
        train = [row for row in rows if row.digest not in held]
        record = self.lanes.file.skill(self.id)
        settings = {
            "method": {"ffn_replace": "ffn"}.get(record["kind"], record["kind"]),
            "system": self.habits.system,
            "false_accept_bound": false_accept_bound(self.lanes.file.header),
            "min_precision": (record.get("labels") or {}).get("min_precision"),
            "encoder": None if "encoder" in self.lanes.file.header else "none",
        }
        return Material(train, [], [whole.get(row.digest, row) for row in gate], [], []), settings

    @cached_property
    def versions(self) -> set[str]:
        file = self.lanes.file
        return {n for n in file.skills if first_version(file, n) == first_version(file, self.id)}

    @property
    def config(self) -> ModelConfig:
        return self.lanes.config

    @property
    def frame(self) -> Frame:
        return self.lanes._loader.frame_of(self.id)

    @property
    def habits(self) -> Habits:
        return self.frame.habits or Habits()

    @cached_property
    def labelling(self) -> Labelling | None:
        record = self.lanes.file.skill(self.id)
        return labelling_of(record["labels"]) if kind_of(record) is LABELS else None

    def takes_context(self, row: Row) -> bool:
        return self.lanes._context.objection(self.id, row.request) is None

    def topics(self, rows: Sequence[Row]) -> list[tuple[bool, Decision]]:
        """Whether each is its own kind of request, even if declined; and its best answer."""
        requests = [row.request for row in rows]
        routed = self.lanes.decide(requests)
        pinned = self.lanes.decide(requests, self.id) if self.labelling else routed
        head = self.lanes.file.skill(self.id).get("labels") or {}

        def is_own(row: Row, decision: Decision, own: Decision) -> bool:
            if decision.skill is not None or user_turns(row.request):
                return decision.skill == self.id
            is_far = own.choice and head and not own.choice.similarity >= head["min_similarity"]
            return decision.nearest == self.id and not is_far and self.takes_context(row)

        return [(is_own(*each), each[2]) for each in zip(rows, routed, pinned, strict=True)]

    def has_form(self, row: Row) -> bool | None:
        """Whether the response is one that it could give. None if it may write anything."""
        if self.labelling:
            return {*self.labelling.read(row.response or "")} <= {*self.labelling.names}
        if (constraint := Constraint.of(self, row.request)) is None:
            return None
        try:
            for token in self.frame.encode_reply(row.response or ""):
                constraint.consume(token)
        except InputError:
            return False
        return True

    def like(self, example: Row, row: Row) -> Row:
        """`row` with the context that the skill's `example`s have, where a client may omit it."""
        own, usual = (
            self.habits.applied(as_conversation(row.request)),
            as_conversation(example.request),
        )
        tools = usual.tools if self.habits.tools else own.tools
        return row.asking(replace(own, tools=tools, template_arguments=usual.template_arguments))
