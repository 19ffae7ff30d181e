"""Check the counts that users give."""

import operator
from contextlib import suppress
from numbers import Integral
from typing import Any


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def checked_count(name: str, value: Any, *, least: int = 1, error: type[Exception] = ValueError) -> int:
    """`value` as an `int`. It may be an integer scalar of NumPy or JAX."""
    with suppress(TypeError):
        if not isinstance(value, bool) and (count := operator.index(value)) >= least:
            return count
    raise error(f"{name} must be a whole number of at least {least}, not {value!r}.")
