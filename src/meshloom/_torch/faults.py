"""What keeps a module from being translated, and where in the user's code it is."""

import linecache
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from meshloom._base.text import printable

BRANCH = "Python reads a tensor's value, as for a branch. Use torch.where or torch.cond."
SHAPE = "gives a size or a number that depends on the data. Keep the shape fixed, and use a mask."

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<")


def line_in(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Of frames from the inside out, the first that is the user's, or failing that the first of PyTorch's layers."""
    layer = ""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES):
            return f"{file}:{number}: {linecache.getline(file, number).strip()}".removesuffix(": ")
        if frame.f_code.co_name == "forward" and file.startswith(_LIBRARIES[1]):
            break  # What lies beyond only calls the module.
        if frame.f_code.co_name == "forward":
            layer = layer or f"{file}:{number}"
    return layer


def refusal(module: object, faults: Iterable[tuple[str, str]]) -> NotImplementedError:
    """`faults` has a line and a cause for each."""
    listed = "".join(f"\n- {cause}" + f"\n    {line}" * bool(line) for line, cause in dict.fromkeys(faults))
    return NotImplementedError(printable(f"{type(module).__name__} cannot run in JAX as it is:{listed}", keep="\n"))
