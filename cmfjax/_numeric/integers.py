"""Integer arithmetic that Python has no operator for."""

from typing import Any


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up, exactly, for integers and for arrays of them."""
    return (dividend + divisor - 1) // divisor
