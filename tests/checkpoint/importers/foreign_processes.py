"""One of two processes that restore the files of other libraries, each of which holds the same 63 rows."""

import json
import math
import sys
from pathlib import Path

import jax
import numpy as np

import meshloom as ml
from meshloom._checkpoint.format import grid
from meshloom._checkpoint.io import contents

ml.initialize(cpu_devices=2)
mesh, rank = ml.Mesh("data:4"), jax.process_index()
sources = list(map(Path, sys.argv[1:]))
grid.CHUNK_BYTES = 1024
sizes, deliveries = [], contents.deliveries


def counted(entry, read_chunk, destinations):
    def read(position):
        values = read_chunk(position)
        sizes.append(values.size / math.prod(entry.shape))
        return values

    return deliveries(entry, read, destinations)


def show(name, value):
    print(f"{name}={json.dumps(value)}", flush=True)


def idle_loop(state):
    return ml.Loop(lambda state, _: (state, None), state, mesh=mesh, layouts={"rows": ("data",)})


contents.deliveries = counted
expected = ml.restore(sources[0])["rows"]
for source in sources:
    loop = idle_loop({"rows": np.zeros_like(expected)})
    sizes.clear()
    loop.restore(source, rename=lambda name: "rows")
    show("share", sum(sizes))
    show("equal", np.array_equal(loop.state["rows"], expected))

state = {"w": ml.Variable(np.zeros(4, "f4"), mesh=mesh), "v": ml.Variable(np.zeros(4, "f4"), mesh=mesh)}
own = [sources[0].with_name(f"own-{number}.safetensors") for number in range(2)]


def attempt(name, rename):
    try:
        ml.restore(own[0], state, partial=True, rename=rename)
    except ml.CheckpointError as error:
        show(name, str(error))


attempt("renames", {"w": "wv"[rank]})
attempt("one", {"wx"[rank]: "w"})
# One path leads to two files, as on machines with disks of their own.
opened = contents.Found.open
contents.Found.open = lambda found: opened(found._replace(path=str(own[rank])))
attempt("files", None)
show("untouched", not any(np.any(variable.value) for variable in state.values()))
