"""Whether an array holds an infinity or a NaN."""

import jax.numpy as jnp
import numpy as np

SEVERITY = FINITE, INFINITE, NAN = "finite", "infinite", "nan"


def worst_in(values: np.ndarray) -> str:
    if not values.size or not jnp.issubdtype(values.dtype, jnp.inexact):
        return FINITE
    if values.dtype.kind != "c":
        # Such values have the extreme bit patterns. Narrow floats are slow to compare, and integers are not.
        signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
        extremes = [signed.max(), unsigned.max(), *([signed.min()] if values.itemsize == 1 else [])]
        values = np.frombuffer(b"".join(extreme.tobytes() for extreme in extremes), values.dtype)
    with np.errstate(invalid="ignore"):
        return NAN if np.isnan(values).any() else INFINITE if np.isinf(values).any() else FINITE
