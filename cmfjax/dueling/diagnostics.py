"""Running measurements of how the two streams share their work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from cmfjax._numeric.pytrees import pytree
from cmfjax.dueling.checks import Branches, check_actions, check_streams
from cmfjax.dueling.distribution import center
from cmfjax.errors import InputError
from cmfjax.kernels.moments import advantage_moments


@dataclass(frozen=True)
class DiagnosticSettings:
    rate: float = 0.05
    """The weight of a new batch in the advantage variance and the value share."""
    clip_rate: float = 0.01
    """Its weight in the clip bound."""
    clip_level: float = 0.99
    clip_factor: float = 1.5
    clip_min: float = 0.1
    clip_max: float = 100.0

    def __post_init__(self) -> None:
        for name in ("rate", "clip_rate", "clip_level"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"{name} must lie in (0, 1], not {getattr(self, name)}")
        if not (self.clip_factor > 0 and 0 <= self.clip_min <= self.clip_max):
            raise InputError(f"{self} needs clip_factor above 0 and 0 <= clip_min <= clip_max")


_DEFAULTS = DiagnosticSettings()


@pytree
class Diagnostics:
    count: jax.Array
    """Batches observed. The first replaces the initial values."""
    skipped: jax.Array
    """Batches left out because they held NaN or infinity."""
    value_mean: jax.Array
    """The mean value logit of the latest batch."""
    advantage_mean: jax.Array
    """`[D]`: the mean advantage logit of the latest batch, before centering."""
    advantage_variance: jax.Array
    """`[D]`, moving: the variance of the centered advantages."""
    value_share: jax.Array
    """`[D]`, moving: `|mean V| / (|mean V| + |mean centered A of the picked action|)`."""
    clip_bound: jax.Array
    """Moving: `clip_factor` times the `clip_level` quantile of `|centered A|`, clamped."""

    @classmethod
    def init(cls, branch_count: int) -> "Diagnostics":
        return cls(
            count=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            value_mean=jnp.zeros((), jnp.float32),
            advantage_mean=jnp.zeros(branch_count, jnp.float32),
            advantage_variance=jnp.zeros(branch_count, jnp.float32),
            value_share=jnp.full(branch_count, 0.5, jnp.float32),
            clip_bound=jnp.full((), jnp.inf, jnp.float32),
        )

    def update(
        self,
        value: ArrayLike,
        advantages: Sequence[ArrayLike],
        actions: ArrayLike | None = None,
        settings: DiagnosticSettings = _DEFAULTS,
    ) -> "Diagnostics":
        """Observe a batch. Without `actions`, the largest mean advantage is the picked action."""
        value, branches = check_streams(value, advantages)
        if len(branches) != len(self.value_share):
            raise InputError(
                f"these diagnostics follow {len(self.value_share)} branches, not {len(branches)}"
            )
        if not value.size:
            raise InputError("the batch is empty, so there is nothing to observe")
        picked = None
        if actions is not None:
            picked = check_actions(actions, value.shape[:-1], [x.shape[-2] for x in branches])
        return _update(self, *lax.stop_gradient((value, branches)), picked, settings)


@partial(jax.jit, static_argnames="settings")
def _update(
    old: Diagnostics,
    value: jax.Array,
    advantages: Branches,
    actions: jax.Array | None,
    settings: DiagnosticSettings,
) -> Diagnostics:
    def moving(previous: jax.Array, observed: jax.Array, rate: float) -> jax.Array:
        return jnp.where(old.count == 0, observed, previous + rate * (observed - previous))

    def picked_mean(index: int, by_action: jax.Array) -> jax.Array:
        if actions is None:
            return by_action.max(-1).mean()
        return jnp.take_along_axis(by_action, actions[..., index, None], axis=-1).mean()

    moments = [advantage_moments(x) for x in advantages]
    value_part = jnp.abs(value.mean())
    advantage_part = jnp.abs(
        jnp.stack([picked_mean(i, x.action_means) for i, x in enumerate(moments)])
    )
    share = value_part / (value_part + advantage_part + 1e-6)
    variance = jnp.stack([x.variance.mean() for x in moments])
    magnitudes = jnp.abs(jnp.concatenate([x.ravel() for x in center(advantages)]))
    bound = settings.clip_factor * _upper_quantile(magnitudes, settings.clip_level)
    bound = jnp.clip(bound, settings.clip_min, settings.clip_max)
    new = replace(
        old,
        count=old.count + 1,
        value_mean=value.mean(),
        advantage_mean=jnp.stack([x.mean.mean() for x in moments]),
        advantage_variance=moving(old.advantage_variance, variance, settings.rate),
        value_share=moving(old.value_share, share, settings.rate),
        clip_bound=moving(old.clip_bound, bound, settings.clip_rate),
    )
    # One NaN would stay in a moving average for good.
    finite = jnp.isfinite(share).all() & jnp.isfinite(variance).all()
    skipped = replace(old, skipped=old.skipped + 1)
    return jax.tree.map(lambda a, b: jnp.where(finite, a.astype(b.dtype), b), new, skipped)


def _upper_quantile(values: jax.Array, level: float) -> jax.Array:
    """NumPy's default quantile, from the largest values alone, which spares a full sort."""
    from_top = (1 - level) * (len(values) - 1)
    above, below = math.floor(from_top), math.ceil(from_top)
    largest, _ = lax.top_k(values, below + 1)
    return largest[above] + (from_top - above) * (largest[below] - largest[above])
