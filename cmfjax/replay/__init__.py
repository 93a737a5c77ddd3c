"""A pure scheduler for plans, a journaled runner, and the replays that check and rehearse runs.

Two more public modules need JAX, and so are imported by name: `sweep` and `loop`. The events and
commands of `step` are in `messages`.
"""

from cmfjax.replay.catalog import Executor
from cmfjax.replay.messages import Completed
from cmfjax.replay.plan import Plan, PlanError
from cmfjax.replay.rehearsal import shadow
from cmfjax.replay.runner import Ask, Runner, StrictTool
from cmfjax.replay.runs import Recording
from cmfjax.replay.scheduler import step
from cmfjax.replay.state import Budgets, Env, ModelLimits, State
from cmfjax.replay.store import load
from cmfjax.replay.verification import verify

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
