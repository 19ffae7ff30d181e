"""Run a one-device JAX training step on a mesh of devices and hosts."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from meshloom import models
    from meshloom._checkpoint.errors import CheckpointError
    from meshloom._checkpoint.io.read import restore
    from meshloom._checkpoint.io.write import save
    from meshloom._checkpoint.run.manager import CheckpointManager
    from meshloom._cluster.initialize import initialize
    from meshloom._feeds.infeed import Infeed
    from meshloom._layout.assignment import assign_devices
    from meshloom._layout.constraint import shard
    from meshloom._layout.layout import Layout
    from meshloom._layout.mesh import Mesh
    from meshloom._layout.tiles import partition
    from meshloom._loop.loop import Loop
    from meshloom._ops.attention import attention
    from meshloom._ops.local import local
    from meshloom._ops.low_precision import low_precision
    from meshloom._ops.microbatches.accumulate import accumulate
    from meshloom._ops.sparse import sparse
    from meshloom._planner.plan import plan
    from meshloom._planner.result.plan import Plan
    from meshloom._state.replicate import replicate
    from meshloom._state.variable import Variable
    from meshloom._topology.topology import Topology
    from meshloom._torch.net import from_torch
    from meshloom._train.api import train
    from meshloom._train.objectives.interface import Objective

    __version__: str

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "Infeed",
    "Layout",
    "Loop",
    "Mesh",
    "Objective",
    "Plan",
    "Topology",
    "Variable",
    "accumulate",
    "assign_devices",
    "attention",
    "from_torch",
    "initialize",
    "local",
    "low_precision",
    "models",
    "partition",
    "plan",
    "replicate",
    "restore",
    "save",
    "shard",
    "sparse",
    "train",
]

# Names load on first use, so that `meshloom --help` and the launcher never import JAX.
_HOMES = {
    "CheckpointError": "_checkpoint.errors",
    "CheckpointManager": "_checkpoint.run.manager",
    "Infeed": "_feeds.infeed",
    "Layout": "_layout.layout",
    "Loop": "_loop.loop",
    "Mesh": "_layout.mesh",
    "Objective": "_train.objectives.interface",
    "Plan": "_planner.result.plan",
    "Topology": "_topology.topology",
    "Variable": "_state.variable",
    "accumulate": "_ops.microbatches.accumulate",
    "assign_devices": "_layout.assignment",
    "attention": "_ops.attention",
    "from_torch": "_torch.net",
    "initialize": "_cluster.initialize",
    "local": "_ops.local",
    "low_precision": "_ops.low_precision",
    "partition": "_layout.tiles",
    "plan": "_planner.plan",
    "replicate": "_state.replicate",
    "restore": "_checkpoint.io.read",
    "save": "_checkpoint.io.write",
    "shard": "_layout.constraint",
    "sparse": "_ops.sparse",
    "train": "_train.api",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("meshloom")
    if name == "models":
        return _import_module("meshloom.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'meshloom' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"meshloom.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
