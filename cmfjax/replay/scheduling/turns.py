"""Model-driven nodes: a model's turns and the tool calls that they ask for, within one attempt.

Texts that enter a transcript or a failure become part of the state, so they are areev's.
"""

import json
from dataclasses import dataclass
from typing import Any

from cmfjax._io.files import Json
from cmfjax.replay.messages import Completed, Effect, Failed, Key, Outcome
from cmfjax.replay.plans.catalog import Executor
from cmfjax.replay.scheduling.draft import Draft
from cmfjax.replay.scheduling.fanout import resolve_task
from cmfjax.replay.scheduling.transcripts import (
    SUMMARY_REQUEST,
    cannot_fold,
    foldable,
    folded,
    said_by_user,
    tool_message,
)
from cmfjax.replay.values.frozen import frozen
from cmfjax.replay.values.schemas import violation

_NEXT_TURN = "NextTurn"
_OMITTED_WHEN_EMPTY = ("last_prompt_tokens", "folding", "fold_forced", "folds")


def due_flows(run: Draft) -> list["Flow"]:
    """Those that wait to start an effect, by node and then by task."""
    places = (name.partition("@") for name, flow in run.abstract_flows.items() if flow["need"])
    return [Flow(run, *place) for place in sorted((int(node), path) for node, _, path in places)]


@dataclass
class Flow:
    """The conversation of one node, or of one of its tasks. All its state is in `run`."""

    run: Draft
    node: int
    path: str

    @property
    def _name(self) -> str:
        return f"{self.node}@{self.path}" if self.path else str(self.node)

    @property
    def is_open(self) -> bool:
        return self._name in self.run.abstract_flows

    def __getitem__(self, field: str) -> Any:
        return self.run.abstract_flows[self._name].get(field, 0)

    def _set(self, **changes: Any) -> None:
        fields = self.run.abstract_flows.get(self._name, {}) | changes
        kept = {name: x for name, x in fields.items() if x or name not in _OMITTED_WHEN_EMPTY}
        self.run.abstract_flows[self._name] = frozen(kept)

    def start(self, value: Any) -> None:
        instruction = self._settings.get("instruction", self._node_name)
        first = said_by_user({"instruction": instruction, "state": value})
        empty: Json = {"pending_tools": {}, "round_results": {}}
        self._set(messages=[first], next_effect_seq=0, unknown_strikes=0, need=_NEXT_TURN, **empty)
        self.advance()

    def advance(self) -> None:
        if self["need"] == _NEXT_TURN:
            self._ask_model()
        elif not self.run.exhausted:
            calls = self["need"]["Tools"]
            self._set(need=None)
            for call in calls:
                if self.is_open and (key := self._next_key("tool")):
                    self._set(pending_tools=self["pending_tools"] | {str(key.effect_seq): call})
                    self._emit(key, self._offered[call["tool_name"]], self._arguments(call))

    def resolve(self, key: Key, outcome: Outcome) -> None:
        if key.kind == "tool":
            self._take_tool_result(key, outcome)
        elif isinstance(outcome, Failed):
            self._take_failed_turn(outcome)
        else:
            reply = outcome.result if isinstance(outcome.result, dict) else {}
            text = reply["text"] if isinstance(reply.get("text"), str) else None
            if self["folding"]:
                self._take_summary(key, text or "")
            else:
                self._set(last_prompt_tokens=outcome.input_tokens)
                self._take_reply(reply, text)

    @property
    def _node_name(self) -> str:
        return self.run.plan.nodes[self.node]

    @property
    def _settings(self) -> Json:
        return self.run.plan.llm.get(self._node_name, {})

    @property
    def _offered(self) -> dict[str, Executor]:
        return self.run.env.offered(self._node_name)

    def _next_key(self, kind: str) -> Key | None:
        """None, with the node failed, once the attempt has used up its effects."""
        run, number = self.run, self["next_effect_seq"]
        if number >= run.env.model_limits.max_effects:
            self._fail("ExecutorError: llm loop exceeded max_effects_per_attempt")
            return None
        self._set(next_effect_seq=number + 1)
        attempt = run.send_tasks[self.path].attempt if self.path else run.attempt[self.node]
        return Key(self.path, self._node_name, attempt, number, kind)

    def _emit(self, key: Key, executor: Executor, value: Json) -> None:
        self.run.outstanding.add(key)
        self.run.commands.append(Effect(key, executor, frozen(value)))

    def _ask_model(self) -> None:
        run, limits, messages = self.run, self.run.env.model_limits, self["messages"]
        reserve, budget = self._settings.get("max_tokens", limits.max_tokens), run.env.budgets
        spent = run.spent["input_tokens"] + run.spent["output_tokens"]
        if budget.max_tokens is not None and spent + reserve > budget.max_tokens:
            run.exhausted = "Tokens"
            return
        prompt, ceiling = self["last_prompt_tokens"], limits.context_tokens
        must_fold = self["fold_forced"] or (ceiling is not None and prompt + reserve > ceiling)
        if must_fold and not foldable(messages):
            self._fail(cannot_fold(self._node_name, prompt, ceiling))
        elif key := self._next_key("llm"):
            turn = {"messages": messages}
            if must_fold:
                span = {"from": 1, "to": 1 + foldable(messages)}
                self._set(folding=span | {"effect_seq": key.effect_seq}, fold_forced=False)
                turn = {"messages": [*messages[1 : span["to"]], SUMMARY_REQUEST], "fold": span}
            self._set(need=None)
            self._emit(key, run.env.executors[self.node], turn)

    def _take_summary(self, key: Key, summary: str) -> None:
        count = self["folds"] + 1
        messages = folded(self["messages"], self["folding"]["to"], count, key, summary)
        self._set(messages=messages, folds=count, last_prompt_tokens=0, folding=None)
        self._set(need=_NEXT_TURN)
        self.run.folds += 1

    def _take_failed_turn(self, failure: Failed) -> None:
        was_folding = self["folding"]
        self._set(folding=None, need=_NEXT_TURN)
        if failure.cause == "context_overflow" and was_folding:
            ceiling = self.run.env.model_limits.context_tokens
            self._fail(cannot_fold(self._node_name, self["last_prompt_tokens"], ceiling))
        elif failure.cause == "context_overflow":
            self._set(fold_forced=True)
        elif failure.cause == "schema_validation_failed" and not was_folding:
            advice = "Correct it and answer again."
            self._correct(f"Your previous output failed validation: {failure.detail}. {advice}")
        elif not failure.retryable:
            self._fail(f"ExecutorError: {failure.detail}")

    def _take_reply(self, reply: Json, text: str | None) -> None:
        listed = reply.get("tool_calls")
        calls = [self._read_call(call) for call in listed] if isinstance(listed, list) else []
        if unknown := [c["tool_name"] for c in calls if c["tool_name"] not in self._offered]:
            self._strike(json.dumps(unknown, ensure_ascii=False))
        elif complaint := next(filter(None, map(self._complaint, calls)), None):
            self._correct(f"{complaint} Correct the call and try again.")
        elif calls:
            asked = [
                {"id": c["model_call_id"], "name": c["tool_name"], "arguments": c["arguments"]}
                for c in calls
            ]
            message = {"role": "assistant", "text": text, "tool_calls": asked}
            message |= {name: reply[name] for name in ("provider_content",) if name in reply}
            self._set(messages=[*self["messages"], message], need={"Tools": calls})
        else:
            self._finish(_as_result(self._node_name, text or ""))

    def _read_call(self, call: Any) -> Json:
        call = call if isinstance(call, dict) else {}
        call_id, name = (x if isinstance(x := call.get(k), str) else "" for k in ("id", "name"))
        # Providers allow no dots in a tool's name, so a model sees underscores.
        meant = [tool for tool in self._offered if tool.replace(".", "_") == name]
        name = meant[0] if len(meant) == 1 and name not in self._offered else name
        return {"model_call_id": call_id, "tool_name": name, "arguments": call.get("arguments")}

    def _definition(self, call: Json) -> Json:
        return self.run.env.tools.get(self._offered[call["tool_name"]].address, {})

    def _arguments(self, call: Json) -> Json:
        return call["arguments"] | (self._definition(call).get("locked_params") or {})

    def _complaint(self, call: Json) -> str | None:
        definition, why = self._definition(call), None
        schema = definition.get("input_schema") if definition.get("strict") else None
        if not isinstance(call["arguments"], dict):
            why = "arguments are not a JSON object"
        elif kind := violation(self._arguments(call), schema):
            why = f"schema violation: {kind}"
        return why and f"Arguments for tool '{call['tool_name']}' failed validation ({why})."

    def _strike(self, unknown: str) -> None:
        if self["unknown_strikes"]:
            after = "after a corrective re-prompt"
            self._fail(f"ExecutorError: model called unknown tool(s) {unknown} {after}")
            return
        choices = json.dumps([name.replace(".", "_") for name in self._offered], ensure_ascii=False)
        self._set(unknown_strikes=1)
        self._correct(f"Unknown tool(s) {unknown}; choose among: {choices}")

    def _correct(self, text: str) -> None:
        self._set(messages=[*self["messages"], said_by_user(text)], need=_NEXT_TURN)

    def _take_tool_result(self, key: Key, outcome: Outcome) -> None:
        pending, number = dict(self["pending_tools"]), str(key.effect_seq)
        longest = self.run.env.model_limits.tool_result_chars
        message = tool_message(pending.pop(number)["model_call_id"], key, outcome, longest)
        results = self["round_results"] | {number: message}
        self._set(pending_tools=pending, round_results=results)
        if not pending:
            in_order = [results[number] for number in sorted(results, key=int)]
            self._set(messages=[*self["messages"], *in_order], round_results={}, need=_NEXT_TURN)

    def _finish(self, result: Json) -> None:
        del self.run.abstract_flows[self._name]
        if self.path:
            resolve_task(self.run, self.path, Completed(result))
        else:
            self.run.node_state[self.node], self.run.results[self.node] = "DoneOk", result

    def _fail(self, detail: str) -> None:
        run = self.run
        del run.abstract_flows[self._name]
        if self.path:
            run.send_tasks[self.path] = run.send_tasks[self.path]._replace(state="Done")
        run.fail(self.node, detail, self.path)


def _as_result(node: str, text: str) -> Json:
    """A final answer that is a JSON object merges as one. Any other goes under the node's name."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        value = None
    return frozen(value if isinstance(value, dict) else {node: text})
