"""What a plan's nodes are bound to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from cmfjax._io.files import Json
from cmfjax.replay.plans.plan import Plan, PlanError


@dataclass(frozen=True)
class Executor:
    kind: str
    """`host`, `client`, `subgraph`, or `abstract` for a node that a model would drive."""
    tool_name: str
    address: str = ""


@dataclass(frozen=True)
class Catalog:
    """Tool definitions, oldest first, and plans, each by address."""

    tools: Mapping[str, Json]
    workflows: Mapping[str, Json]

    @cached_property
    def _newest(self) -> dict[str, str]:
        return {tool["tool_name"]: address for address, tool in self.tools.items()}

    def pin(self, plan: Plan) -> tuple[Executor, ...]:
        return tuple(
            self._executor(node, plan.bindings.get(node, self._newest.get(node)))
            for node in plan.nodes
        )

    def _executor(self, node: str, address: str | None) -> Executor:
        if address is None:
            return Executor("abstract", node)
        if tool := self.tools.get(address):
            return Executor(tool.get("executor_kind") or "host", tool["tool_name"], address)
        if address in self.workflows:
            return Executor("subgraph", node, address)
        raise PlanError(
            f"bindings of '{node}': no stored tool or plan has the address {address!r}", "RUN-E004"
        )

    def address_of(self, plan: Plan) -> str | None:
        """Where a plan with the same content is stored."""
        for address, body in self.workflows.items():
            if body.get("nodes") == list(plan.nodes) and Plan.from_stored(body) == plan:
                return address
        return None

    def plan_at(self, address: str) -> Plan:
        if address not in self.workflows:
            known = ", ".join(list(self.workflows)[:8]) or "none"
            raise PlanError(
                f"no stored plan has the hash {address}; some that do: {known}", "RUN-E004"
            )
        return Plan.from_stored(self.workflows[address])

    def subplan(self, executor: Executor) -> Plan:
        address = self.tools.get(executor.address, {}).get("plan", executor.address)
        return Plan.from_stored(self.workflows[address])
