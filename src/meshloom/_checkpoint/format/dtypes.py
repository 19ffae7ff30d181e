"""The dtypes of the format, and the casts between them that lose nothing."""

import re
from typing import Any

import ml_dtypes
import numpy as np

_ZARR = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
_EXTENDED = re.compile(r"bfloat16|float[468]_\w+|u?int[124]")
KEY = re.compile(r"key<\w+>")


def named(name: str) -> np.dtype | None:
    """The dtype of this name, if the format has one."""
    if name in _ZARR:
        return np.dtype(name)
    if _EXTENDED.fullmatch(name) and hasattr(ml_dtypes, name):
        return np.dtype(getattr(ml_dtypes, name))
    return None


def carrier(dtype: np.dtype) -> np.dtype:
    """The dtype that Zarr sees: the same, or unsigned integers with the bits of one that it lacks."""
    return dtype if dtype.name in _ZARR else np.dtype(f"uint{8 * dtype.itemsize}")


def is_lossless(source: np.dtype, target: np.dtype) -> bool:
    """Whether `target` holds every value of `source`. NumPy's "safe" casts include int64 to float64."""
    if source == target:
        return True
    if target.kind == "b" or (source.kind == "c" and target.kind != "c"):
        return False
    old, new = _limits(source), _limits(target)
    if not float(new.min) <= float(old.min) or not float(old.max) <= float(new.max):
        return False
    if _is_integer(source):
        return _is_integer(target) or old.bits <= new.nmant + 1
    return not _is_integer(target) and old.nmant <= new.nmant and old.minexp >= new.minexp


def survives(value: np.ndarray, target: np.dtype) -> bool:
    """Whether one number is the same in `target`. 0.1 is: in float32 it still reads 0.1."""
    if value.dtype.kind == "c" and target.kind != "c":
        return False
    with np.errstate(all="ignore"):
        cast = value.astype(target)
    before, after = value.item(), cast.item()
    if before == after or (before != before and after != after):
        return True
    return value.dtype.kind == target.kind == "f" and float(str(cast)) == before


def _is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name or dtype.kind == "b"


def _limits(dtype: np.dtype) -> Any:
    if dtype.kind == "b":
        return ml_dtypes.iinfo(ml_dtypes.uint2)
    return ml_dtypes.iinfo(dtype) if _is_integer(dtype) else ml_dtypes.finfo(dtype)
