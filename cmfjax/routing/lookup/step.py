"""The lookup step, which follows the router's decision."""

from collections.abc import Sequence
from dataclasses import replace

from cmfjax import cmf
from cmfjax.cmf.kinds import LOOKUP, kind_of
from cmfjax.cmf.kinds.lookup import is_key_first
from cmfjax.routing.lookup.table import Table
from cmfjax.routing.lookup.words import is_strong
from cmfjax.routing.policy import Consultation, Decision

_CONTEXT = "Справочная карточка / Reference card:\n{excerpt}\n\n{message}"


def key_first_records(file: cmf.CmfFile) -> list[str]:
    return [name for name, skill in file.skills.items() if is_key_first(skill)]


class LookupStep:
    """A file's tables, each opened when first needed."""

    def __init__(self, file: cmf.CmfFile, mode: str) -> None:
        self.file, self.mode = file, mode
        self._tables: dict[str, Table] = {}

    def is_table(self, skill: str | None) -> bool:
        return skill is not None and kind_of(self.file.skill(skill)) is LOOKUP

    def table(self, skill: str) -> Table:
        if skill not in self._tables:
            self._tables[skill] = Table(self.file, skill)
        return self._tables[skill]

    def entry_of(self, skill: str, name: str) -> int | None:
        """The entry that a prompt's source name resolves to, to compare with the one it hit."""
        match = self.table(skill).find(name) if self.is_table(skill) else None
        return match.entry if match else None

    def apply(self, decision: Decision, turns: Sequence[str], may_take: Sequence[str]) -> Decision:
        """Consult a table that was picked, or let one of `may_take` take a backbone decision."""
        if decision.skill is not None and self.is_table(decision.skill):
            hit = None if self.mode == "off" else self.table(decision.skill).answer(turns)
            consulted = replace(
                decision, lookup=Consultation(decision.skill, "router", self.mode, hit)
            )
            cause = (
                "lookup is off" if self.mode == "off" else "the table has no key of this message"
            )
            return (
                consulted
                if hit
                else replace(consulted, skill=None, reason=f"{decision.reason}; {cause}")
            )
        if decision.skill is None and self.mode != "off":
            for skill in may_take:
                hit = self.table(skill).answer(turns[-1:])
                if hit and is_strong(hit.match.words):
                    reason = f"key_first: the strong key {hit.match.key!r}"
                    return replace(
                        decision,
                        skill=skill,
                        reason=reason,
                        lookup=Consultation(skill, "key_first", self.mode, hit),
                    )
        return decision


def stored_answer(decision: Decision) -> str | None:
    """The reply, if a table gives it without generating."""
    lookup = decision.lookup
    return lookup.hit.answer if lookup and lookup.hit and lookup.mode == "answer" else None


def generation_text(decision: Decision, message: str) -> str:
    lookup = decision.lookup
    if lookup and lookup.hit and lookup.mode == "context":
        return _CONTEXT.format(excerpt=lookup.hit.excerpt, message=message)
    return message
