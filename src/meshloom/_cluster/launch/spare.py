"""A process that has done a rank's imports, and becomes that rank when it is told to.

Its arguments are the descriptor to wait on, the file that lists the imports, and those that Python was to have.
"""

import gc
import json
import os
import runpy
import sys
from pathlib import Path

from meshloom._cluster.faults import say
from meshloom._cluster.recovery import imports


def main() -> None:
    waiting, listing, *arguments = sys.argv[1:]
    given = dict(os.environ)
    kind, target = arguments[:2] if arguments[0] in ("-m", "-c") else ("", arguments[0])
    if not sys.flags.safe_path:
        sys.path[0] = {"-m": os.getcwd(), "-c": ""}.get(kind, os.path.dirname(os.path.realpath(target)))
    if listing and (problem := imports.repeat(json.loads(Path(listing).read_text())) or _holds_devices()):
        say(f"restarts will do their imports again, since {problem}.")
        os.execve(
            sys.executable, [sys.executable, "-m", "meshloom._cluster.launch.spare", waiting, "", *arguments], given
        )
    gc.freeze()

    with open(int(waiting), "rb") as file:
        variables = file.read()
    if not variables:
        return
    os.environ.update(json.loads(variables))
    if not listing:
        os.execv(sys.executable, [sys.executable, *arguments])
    sys.orig_argv, sys.argv = [sys.executable, *arguments], [kind or target, *arguments[1 + bool(kind) :]]
    if kind == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif kind == "-c":
        sys.modules["__main__"] = module = type(sys)("__main__")
        exec(compile(target, "<string>", "exec"), vars(module))
    else:
        runpy.run_path(target, run_name="__main__")


def _holds_devices() -> str | None:
    from meshloom._cluster.initialize import has_started

    return "one of them starts JAX" if has_started() else None


if __name__ == "__main__":
    main()
