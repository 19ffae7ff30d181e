"""Failures of background saves. One that no call was there to raise fails the process."""

import atexit
import ctypes
import os
import sys
from functools import cache

# By the run's location, since the manager may be gone by the end.
_unheard: dict[str, Exception] = {}


def note(run: str, failure: Exception) -> None:
    _unheard[run] = failure


def clear(run: str) -> None:
    """The failure has been raised, or a later save to the run has succeeded."""
    _unheard.pop(run, None)


@cache
def watch_exit(pid: int) -> None:
    atexit.register(_fail_if_unheard, pid)


def _fail_if_unheard(pid: int) -> None:
    if pid != os.getpid() or not _unheard:
        return
    for run, failure in _unheard.items():
        print(f"meshloom: error: {failure} (in {run})", file=sys.stderr)
    # An exit handler cannot set the status, and `os._exit` here would skip the others and lose unflushed files.
    # C's own handlers run after all that.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
