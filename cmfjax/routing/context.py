"""The one rule for context: a skill takes a request only if it will honour all of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from cmfjax.data.conversations import Request, as_conversation, user_turns
from cmfjax.data.manners import is_manner
from cmfjax.model.loading import Loader
from cmfjax.routing.earlier_turns import stored_turns
from cmfjax.routing.features import ReadPhi
from cmfjax.routing.follow_ups import FollowUps
from cmfjax.routing.lookup.step import LookupStep
from cmfjax.routing.policy import Decision

Route = Callable[[Sequence[str]], list[Decision]]


class ContextRule:
    def __init__(
        self, loader: Loader, skills: Collection[str], lookup: LookupStep, drop_unseen: bool
    ) -> None:
        self._loader, self._lookup, self._drop_unseen = loader, lookup, drop_unseen
        self._turns = stored_turns(loader.file, skills)

    def objection(self, skill: str, request: Request) -> str | None:
        """Why `skill` cannot take a request of this form, and what to do about it."""
        whole, contract = (
            as_conversation(request),
            self._loader.file.skill(skill).get("prompt_contract"),
        )
        if self._lookup.is_table(skill) and contract is None:
            if self._answers_from_a_table(skill) and not is_manner(whole.system or ""):
                return f"{skill} gives stored answers, which cannot follow this system prompt"
            return None
        if (frame := self._loader.learned_frame(skill)) and frame.habits:
            cause = frame.habits.objection(
                frame.habits.trimmed(whole) if self._drop_unseen else whole
            )
        else:
            cause = "this model has no such frame; upgrade cmfjax, or teach the skill again"
        return cause and f"prompt contract {contract or 'none'} not satisfied for {skill}: {cause}"

    def enforce(
        self,
        decision: Decision,
        request: Request,
        follow_ups: Mapping[str, FollowUps],
        read: ReadPhi,
        route: Route,
    ) -> Decision:
        if (skill := decision.skill) is None:
            return decision
        objection = self.objection(skill, request)
        if not objection and self._has_strange_turns(skill, request, follow_ups, read, route):
            objection = f"{skill} never saw an earlier turn like one of these"
        if objection is None:
            return decision
        return replace(decision, skill=None, reason=objection, choice=None, lookup=None)

    def _answers_from_a_table(self, skill: str) -> bool:
        is_stored = self._lookup.is_table(skill) and self._lookup.mode == "answer"
        return is_stored and not self._drop_unseen

    def _has_strange_turns(
        self,
        skill: str,
        request: Request,
        follow_ups: Mapping[str, FollowUps],
        read: ReadPhi,
        route: Route,
    ) -> bool:
        """A turn is familiar if it is the skill's own kind of request, or like those it saw."""
        texts = user_turns(request)
        if self._answers_from_a_table(skill):
            texts = [text for text in texts if not self._lookup.table(skill).find(text)]
        elif self._drop_unseen or self._lookup.is_table(skill):
            return False
        elif skill in self._turns:
            texts = self._turns[skill].strange(read, texts)
        if texts and skill in follow_ups:
            follows = follow_ups[skill].accepts(read, texts)
            texts = [text for text, known in zip(texts, follows, strict=True) if not known]
        return bool(texts) and any(decision.skill != skill for decision in route(texts))
