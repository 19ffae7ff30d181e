"""Run the compiler's passes on a small function, and read its text before and after one of them."""

import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import numpy as np

import meshloom as ml
from meshloom._compiler import driver
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.backends import cpu
from meshloom._compiler.module import Port
from meshloom._compiler.report.dump import printer_for
from meshloom._compiler.step import ShardedStep
from meshloom._compiler.strategy import Options
from meshloom._compiler.verify import verify
from meshloom._graph.jaxprs import Reader
from meshloom._layout.formats import Format, to_spec
from meshloom._layout.mesh import compiling_for


def batch(*shape, dtype=np.float32, on=("data",)):
    return shape, dtype, on, True


def state(*shape, dtype=np.float32, on=("data",)):
    """The function's first results replace the leaves of its state."""
    return shape, dtype, on, False


def module_of(fn, *arguments, mesh="data:2", **options):
    mesh, ports = ml.Mesh(mesh).jax_mesh, []
    for number, (shape, dtype, on, is_batch) in enumerate(arguments):
        format = Format(shape, np.dtype(dtype), mesh, to_spec(on, len(shape)))
        ports.append(Port(format, f"leaf{number}", frozenset() if is_batch else frozenset(["data"]), is_batch))
    jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(*each[:2]) for each in arguments))
    wanted = [port for port in ports if not port.is_batch]
    wanted += [None] * (len(jaxpr.out_avals) - len(wanted))
    return ShardedStep(Reader(mesh.shape).read(jaxpr), MeshAxes.of(mesh, ["data"]), ports, wanted, Options(**options))


def around(name, module):
    """The operations just before and just after a pass, without their numbers, parameters and source lines."""
    texts = []
    with compiling_for(module.axes.mesh):
        for each in driver.PASSES:
            texts.append(operations(module))
            if each.applies(module):
                each.run(module)
                verify(module, each.name)
            if each.name == name:
                return texts[-1], operations(module)
    raise KeyError(name)


def operations(module):
    lines = printer_for(module).text(module.graph).splitlines()
    found = (re.match(r" *(.*?) = ([\w.-]+)\(", line) for line in lines)
    return [f"{match[2]} {re.sub(r'%[0-9]+: ', '', match[1])}" for match in found if match]


def names(lines):
    return [line.split()[0] for line in lines]


class RaggedGroup(cpu.BACKEND.group):
    """XLA has no ragged all-to-all for CPUs. This one sends every row, and spoils those that would have stayed."""

    def ragged(self, rows, sent, received):
        row = np.arange(rows.shape[1])[:, None]
        arrived = jax.lax.all_to_all(jax.numpy.where(row < sent[:, None, None], rows, np.nan), self.axes, 0, 0)
        return jax.numpy.where(row < received[:, None, None], arrived, np.nan)


@contextmanager
def with_the_passes_of_gpus():
    backend = replace(cpu.BACKEND, group=RaggedGroup, sends_ragged=True, least_piece_flops=1)
    with (
        mock.patch("meshloom._compiler.module.backend_of", lambda _: backend),
        mock.patch("meshloom._compiler.schedule.overlap._LEAST_PIECE_BYTES", 1),
        mock.patch("meshloom._compiler.schedule.buckets._SMALL_BYTES", 0),
    ):
        yield
