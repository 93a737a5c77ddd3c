"""What the guard carries from step to step, and what it reports."""

from dataclasses import field, fields, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.training.canaries import Verdict
from cmfjax.training.candidate import Trainable
from cmfjax.training.extremes import upgraded_worst
from cmfjax.training.metrics import Finding
from cmfjax.training.veils import Veil, unveiled


@pytree
class GuardState:
    current: Trainable
    """Where training stands. It may hold steps that the canaries have not yet seen."""
    accepted: Trainable
    """The last state that passed the canaries. This is the one to keep."""
    accepted_features: Any
    start_predicted: Any
    start_correct: Any
    step: jax.Array
    """Steps attempted. It advances on a refusal too, so that the same batch is not retried."""
    scale: jax.Array
    gradient_peak: jax.Array
    refusals_by_reason: jax.Array
    """`[10]`, indexed by `Reason`."""
    last_refusal: Verdict
    worst: jax.Array
    """The lowest utility and retention and the highest drift and spike; out of range until seen."""
    halted: jax.Array
    """Set by a refusal at the smallest scale, or once patience ends. Nothing changes after it."""
    dropped: jax.Array
    """How many of the latest steps in a row were not finite."""
    baselines: dict[str, Any] = field(default_factory=dict)
    """What each of your own measurements compares with."""

    @property
    def params(self) -> Any:
        return self.current.params

    @property
    def model_state(self) -> Any:
        return self.current.model_state

    @property
    def refusals(self) -> jax.Array:
        return self.refusals_by_reason.sum(-1)


@pytree
class StepReport:
    loss: jax.Array
    checked: jax.Array
    """Whether the canaries ran. If not, the verdict's measurements are NaN."""
    verdict: Verdict
    """Once the guard has halted, it repeats the reason for that."""
    scale: jax.Array
    spike: jax.Array
    """-1 unless the guard observes or has a spike bound, and on the first step."""
    halted: jax.Array | bool = False
    watched: tuple[str, ...] = field(default=(), metadata=STATIC)
    """Which of utility, retention, drift and spike this guard measures."""

    def metrics(self, prefix: str = "guard/") -> dict[str, jax.Array]:
        """Flat float32 numbers for any logger. What this step did not measure is NaN."""
        verdict = self.verdict
        found = {
            "refused": verdict.reason != 0,
            "reason": verdict.reason,
            "checked": self.checked,
            "halted": self.halted,
            "scale": self.scale,
        }
        found |= {name: getattr(verdict, name) for name in self.watched if name != "spike"}
        found |= {name: verdict.measurement(name) for name in verdict.measurements}
        with jax.debug_nans(False):
            if "spike" in self.watched:
                found["spike"] = jnp.where(self.spike >= 0, self.spike, jnp.nan)
            return {prefix + name: jnp.asarray(x, jnp.float32) for name, x in found.items()}


METRIC_NAMES = {
    "refused", "refusals", "reason", "checked", "halted", "scale", "utility", "retention", "drift",
    "spike",
}  # fmt: skip


@cache
def teach_flax_to_serialise() -> None:
    """Called when a state is first made, since Flax takes a third of a second to import."""
    from flax import serialization

    def names(tree: Any) -> list[str]:
        return [f.name for f in fields(tree) if not f.metadata.get("static")]

    def to_dict(tree: Any) -> dict[str, Any]:
        return {name: serialization.to_state_dict(getattr(tree, name)) for name in names(tree)}

    def from_dict(like: Any, stored: dict[str, Any]) -> Any:
        if isinstance(like, GuardState):
            stored = {"dropped": jnp.zeros_like(stored["step"])} | stored
        read = {
            n: serialization.from_state_dict(getattr(like, n), stored[n], n) for n in names(like)
        }
        if isinstance(like, GuardState):
            read["worst"] = jax.tree.map(upgraded_worst, read["worst"])
        return replace(like, **read)

    def veil_from_dict(like: Veil, stored: dict[str, Any]) -> Veil:
        leaves = jax.tree.leaves(serialization.from_state_dict(unveiled(like), stored))
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    serialization.register_serialization_state(
        Veil, lambda veil: serialization.to_state_dict(unveiled(veil)), veil_from_dict
    )
    for cls in (GuardState, StepReport, Trainable, Verdict, Finding):
        serialization.register_serialization_state(cls, to_dict, from_dict)
