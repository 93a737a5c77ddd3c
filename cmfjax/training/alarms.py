"""Telling the user, from inside a compiled step, that the guard is holding a run back."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cmfjax.training.state import GuardState
from cmfjax.training.varying import alike

_MANY, _ONE_IN = 16, 100
"""Dynamic loss scaling drops a few steps at first, and then about one in 2,000."""


class GuardWarning(UserWarning):
    """A guard has halted, or has refused many steps."""


@jax.jit
def sounded(before: jax.Array, refused: jax.Array, *counts: jax.Array) -> jax.Array:
    """`halted`, after any warning. `counts` are as `counts_of` gives them."""
    halted, refusals, dropped, step = counts
    doubled = (refusals >= _MANY) & (refusals & (refusals - 1) == 0)
    many = doubled & (refusals >= step // _ONE_IN) | (dropped == _MANY)
    loud = refused & many | halted & ~before

    def sound(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # An effect would slow every call down. A result that the state holds is never left out.
        shape = jax.ShapeDtypeStruct((), bool)
        found = jax.pure_callback(_warn, shape, carry[0], *counts, vmap_method="broadcast_all")
        return alike(carry[0], (jnp.bool_(False), found))

    return lax.while_loop(lambda carry: carry[0], sound, alike(loud, (loud, halted)))[1]


def counts_of(state: GuardState) -> tuple[jax.Array, ...]:
    return state.halted, state.refusals, state.dropped, state.step


def _warn(loud: np.ndarray, *counts: np.ndarray) -> np.ndarray:
    halted, refusals, dropped, step = map(np.asarray, counts)
    for run in map(tuple, np.argwhere(np.asarray(loud))):
        whose = f"the guard of run {', '.join(map(str, run))}" if run else "the guard"
        said = f"{whose} has refused {refusals[run]} of {step[run]} steps"
        if halted[run]:
            said += ", and has HALTED: no later step will change the parameters"
        cause = lasting_fault(int(dropped[run])) if dropped[run] > 1 else "Its `explain` says why"
        warnings.warn(f"{said}. {cause}", GuardWarning, stacklevel=1)
    return halted


def lasting_fault(dropped: int) -> str:
    return (
        f"The last {dropped} steps held NaN or infinity. Under optax.MultiSteps one NaN stays in "
        "the sum for good, unless the guard is outside it"
    )
