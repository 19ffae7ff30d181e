"""Write a program as text, for `MESHLOOM_DUMP`."""

from collections import Counter
from pathlib import Path

import jax

from meshloom._compiler.module import Module
from meshloom._graph.printing import Printer

_written = Counter[Path]()


def printer_for(module: Module) -> Printer:
    return Printer(module.found.as_made) if module.is_placed else Printer()


def write(module: Module, folder: str, name: str) -> None:
    """A process's programs follow each other in the file. All processes have the same, so only the first writes."""
    if jax.process_index():
        return
    path = Path(folder).expanduser().absolute() / name
    title = f"# Program {_written[path] + 1}, on the mesh {dict(module.axes.mesh.shape)}\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if _written[path] else "w", encoding="utf-8") as file:
            file.write(title + printer_for(module).text(module.graph))
    except OSError as error:
        raise ValueError(f"MESHLOOM_DUMP must name a folder that can be written: {error}") from None
    _written[path] += 1
