"""A random step whose layers are stacked and split over stages, with random operations before, in and after them."""

import sys

import jax
import jax.numpy as jnp
from jax import lax

import meshloom as ml
from random_steps import operations
from random_steps.case import Case

MESHES = ["data:1,stage:2", "data:1,stage:3", "stage:4,data:2", "data:2,stage:3", "data:2,stage:2,model:2"]


class Pipeline(Case):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        choose = self.choose
        self.mesh, self.microbatches = ml.Mesh(choose.choice(MESHES)), choose.choice([1, 2, 3, 5])
        self.layers, self.backwards, self.remat = choose.randint(2, 6), choose.random() < 0.2, choose.random() < 0.3
        self.uses = {use for use in ("tied", "skip", "context", "extras", "shared") if choose.random() < 0.4}
        self.interleave, stages = None, self.mesh.shape["stage"]
        if self.seed % 2:
            self.interleave = choose.choice([2, 2, 3])
            self.layers, self.microbatches = self.interleave * stages * choose.randint(1, 2), choose.randint(2, 6)

    def forward(self, weights, x, zero):
        def part(name, own):
            return operations.Source(f"{self.seed}{name}", self, {**own, "zero": zero}).body()

        def layer(y, own):
            y = part("layer", own)(y + own["layer"] + (entering if "context" in self.uses else 0))
            return y * (weights["first"] if "shared" in self.uses else 1), jnp.cos(y).mean((0, 1))

        entering = part("in", weights)(x * weights["first"])
        stacks = {name: w for name, w in weights.items() if "layer" in name} or {"layer": jnp.ones(self.layers)}
        y, extras = lax.scan(jax.checkpoint(layer) if self.remat else layer, entering, stacks, reverse=self.backwards)
        self.shapes["layer"] = ()
        y = part("out", weights)(y + entering if "skip" in self.uses else y)
        y = part("in", weights)(y) if "tied" in self.uses else y
        return jnp.sin(y).sum() + ((extras**2).sum() if "extras" in self.uses else 0), y

    def shape_of(self, name, shape):
        return (self.layers, *shape) if "layer" in name else shape

    def options(self, weights):
        options = super().options(weights)
        for name, weight in weights.items():
            if "layer" in name:
                rest = [tuple(a for a in axes if a != "stage") for axes in self.layout(self.choose, weight.ndim - 1)]
                options["layouts"][f"/{name}"] = ("stage", *rest)
        if self.choose.random() < 0.9:
            options |= {"batch_axis": "data", "batch_layouts": None, "state_axis": None}
        return options

    def loop(self, weights, batch, options):
        """Some of these steps make no pipeline, and so cannot be interleaved."""
        loop = ml.Loop(self.step, weights, mesh=self.mesh, interleave=self.interleave, **options)
        try:
            loop.explain(batch)
        except ValueError as error:
            if "Cannot interleave" not in str(error):
                raise
            print(f"Seed {self.seed}: {error}", file=sys.stderr)
            return super().loop(weights, batch, options)
        return loop
