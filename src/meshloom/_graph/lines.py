"""The line of the user's code that an operation was traced from."""

import itertools
import os
import sysconfig
from collections.abc import Sequence
from typing import Any

import jax

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = (_PACKAGE, *(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")))
# From here outwards the stack is the call of the loop, not the step.
_TRACER = os.path.join(_PACKAGE, "_state", "scope.py")


def source_line(source: Sequence[Any]) -> str:
    """`source` has the stack of an equation, and then those of the calls that it is in.

    A line outside any installed library comes first. Failing that, the innermost one outside JAX.
    """
    stacks = (each.traceback.frames for each in source if each.traceback)
    frames = itertools.takewhile(lambda frame: frame.file_name != _TRACER, itertools.chain.from_iterable(stacks))
    others = [frame for frame in frames if not frame.file_name.startswith((_JAX, "<frozen"))]
    for frame in [frame for frame in others if not frame.file_name.startswith(_LIBRARIES)] + others:
        return f"{frame.file_name.removeprefix(os.getcwd() + os.sep)}:{frame.line_num} ({frame.function_name})"
    return "an unknown line"


def innermost_line(source: Sequence[Any]) -> tuple[str, int] | None:
    """Outside JAX. Unlike `source_line`, it does not depend on who called the function that has it."""
    frames = (frame for each in source if each.traceback for frame in each.traceback.frames)
    return next(((x.file_name, x.line_num) for x in frames if not x.file_name.startswith((_JAX, "<frozen"))), None)
