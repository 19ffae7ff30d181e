"""Hold a fused kernel against the plain formula before its first use on a kind of chip.

On a GPU that takes a process of its own, since a kernel that faults there takes the whole CUDA context with it.
"""

import hashlib
import json
import os
import pkgutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from meshloom._base.cache import cache_folder
from meshloom._compiler.backends import backend_of
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.formula import Variant, compare
from meshloom._ops.attention.operands import Operands, Residuals

_BANDS = Band(0, None), Band(-70, 150)
_MOST_SECONDS = 120
_NO_DEVICE = 75


class Fused(NamedTuple):
    """Names a module or a class that has `forward` and `backward`, so that another process can find it."""

    name: str
    arguments: tuple[Any, ...] = ()

    def load(self) -> Any:
        found = pkgutil.resolve_name(self.name)
        return found(*self.arguments) if self.arguments else found


def variant_of(operands: Operands, is_nested: bool) -> Variant:
    (*_, heads, size), is_packed = operands.q.shape, operands.query_segments is not None
    precision = jax.default_matmul_precision.value
    return Variant(operands.q.dtype.name, size, heads // operands.k.shape[-2], is_packed, precision, is_nested)


@cache
def is_trusted(fused: Fused, variant: Variant) -> bool:
    """A pass is kept on disk, for this chip, software and source. After a failure, the next process tries again."""
    device, folder = jax.local_devices()[0], cache_folder("kernels")
    facts = fused, variant, device.device_kind, device.client.platform_version, jax.__version__
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    mark = folder and folder / hashlib.sha256(repr(facts).encode() + sources).hexdigest()
    if mark and mark.exists():
        return True
    try:
        run_trial(fused, variant)
    except ArithmeticError as error:
        warnings.warn(
            f"Attention's fused kernel for {variant.dtype} heads of {variant.size} failed its trial on this "
            f"{device.device_kind}: {error}. The step gets another, which is right but may be slower. "
            "Please report this, with the output of `meshloom doctor --json`.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    if mark:
        with suppress(OSError):
            mark.touch()
    return True


def run_trial(fused: Fused, variant: Variant) -> float:
    """The largest relative error. Whatever goes wrong is an `ArithmeticError`."""
    outcome = None if backend_of().is_exclusive else _in_a_process(fused, variant)
    if outcome is None:  # Only one process may have a TPU, or a GPU in exclusive mode.
        with ThreadPoolExecutor(1) as pool:  # The caller may be tracing, which is a thread's own state.
            outcome = pool.submit(_outcome, fused, variant).result()
    if isinstance(outcome, str):
        raise ArithmeticError(outcome)
    return outcome


def _in_a_process(fused: Fused, variant: Variant) -> float | str | None:
    """None if that process cannot have the device."""
    device = jax.local_devices()[0]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_CUDA_VISIBLE_DEVICES": str(device.local_hardware_id),
    }
    command = [
        sys.executable,
        "-Pc",
        f"import {__name__} as trial; trial.main()",
        json.dumps([device.platform, fused, variant]),
    ]
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it did not end in {_MOST_SECONDS} s"
    if done.returncode == _NO_DEVICE:
        return None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"it crashed with status {done.returncode}" + f" ({last[:200]})" * bool(last)
    return json.loads(done.stdout.splitlines()[-1])


def _outcome(fused: Fused, variant: Variant) -> float | str:
    try:
        kernels = fused.load()
        return compare(partial(both_passes, kernels), variant, getattr(kernels, "BANDS", _BANDS))
    except Exception as error:  # A compiler's errors are of any type.
        return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def both_passes(kernels: Any, band: Band, scale: float, operands: Operands, cotangent: jax.Array) -> list[jax.Array]:
    out, total = kernels.forward(band, scale, operands)
    return [out, *kernels.backward(band, scale, operands, Residuals(out, total, cotangent))]


def main() -> None:
    platform, fused, variant = json.loads(sys.argv[1])
    try:
        jax.device_put(0.0, jax.devices(platform)[0]).block_until_ready()
    except RuntimeError:
        sys.exit(_NO_DEVICE)
    print(json.dumps(_outcome(Fused(*fused), Variant(*variant))))
