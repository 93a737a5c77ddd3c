"""Named observation points inside a jitted function."""

from collections.abc import Collection

import jax


class Taps:
    """Collects the values of the wanted stages while a function is traced.

    A function creates one, passes its intermediates through it, and returns `values` beside its
    result. With nothing wanted, the compiled program is the one it would be without taps.
    """

    def __init__(self, wanted: Collection[str] = ()) -> None:
        self.wanted = wanted
        self.values: dict[str, jax.Array] = {}

    def __call__(self, stage: str, value: jax.Array) -> jax.Array:
        if stage in self.wanted:
            self.values[stage] = value
        return value
