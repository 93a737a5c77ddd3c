"""A pure scheduler for plans, a journaled runner, and the replays that check and rehearse runs.

Two more public modules need JAX, and so are imported by name: `sweep` and `loop`. The events and
commands of `step` are in `messages`.
"""

from cmfjax.replay.drivers.rehearsal import shadow
from cmfjax.replay.drivers.runner import Ask, Runner, StrictTool
from cmfjax.replay.drivers.verification import verify
from cmfjax.replay.journals.runs import Recording
from cmfjax.replay.journals.store import load
from cmfjax.replay.messages import Completed
from cmfjax.replay.plans.catalog import Executor
from cmfjax.replay.plans.plan import Plan, PlanError
from cmfjax.replay.scheduling.scheduler import step
from cmfjax.replay.state import Budgets, Env, ModelLimits, State

__all__ = [
    "Ask",
    "Budgets",
    "Completed",
    "Env",
    "Executor",
    "ModelLimits",
    "Plan",
    "PlanError",
    "Recording",
    "Runner",
    "State",
    "StrictTool",
    "load",
    "shadow",
    "step",
    "verify",
]
