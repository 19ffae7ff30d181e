"""One random step: its mesh, layouts and operations, and its comparison with one device."""

import pickle
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np

import meshloom as ml
from random_steps import operations

MESHES = [
    "data:2", "data:3", "data:8", "data:2,model:3", "model:4,data:2", "data:1,model:5", "data:2,seq:4",
    "data:2,seq:2,model:2", "data:2,seq:2,model:2", "seq:2,model:2,data:2",
]  # fmt: skip


class Case:
    def __init__(self, seed, dtype=np.float32):
        """`dtype` is that of the weights, the batch and each operation's result."""
        self.seed, self.choose, self.dtype = seed, random.Random(seed), np.dtype(dtype)
        choose = self.choose
        self.mesh = ml.Mesh(choose.choice(MESHES))
        flavour = choose.choice(["plain"] * 4 + ["special", "narrow"])
        flavour = flavour if self.dtype == np.float32 else "narrow"
        self.special, self.narrow = flavour == "special", flavour == "narrow"
        # Rounding could flip a comparison of narrow floats, and what LAPACK makes of a NaN is not specified.
        more = {"narrow": operations.NARROW * 4, "special": operations.JUMPY}
        self.operations = operations.SMOOTH + more.get(flavour, operations.JUMPY * 2 + operations.LINEAR_ALGEBRA)
        self.length, self.microbatches = choose.choice([2, 2, 3]), choose.choice([1, 1, 1, 1, 2])
        self.shape = [choose.choice([1, 2, 3, 4, 4, 5, 6, 8, 8, 12]) for _ in range(3)]
        self.shapes, self.used, self.on_mesh = {}, {}, False
        self.jitted = jax.jit(lambda weights, batch: self.step(weights, batch))

    def layout(self, choose, rank):
        spec = [[] for _ in range(rank)]
        for axis in choose.sample(list(self.mesh.shape), len(self.mesh.shape)):
            if rank and choose.random() < 0.6:
                choose.choice(spec).append(axis)
        return tuple(map(tuple, spec))

    def forward(self, weights, x, zero):
        y = operations.Source(str(self.seed), self, {**weights, "zero": zero}).chain(self.length)(x * weights["first"])
        return jnp.sin(y.astype(np.float32)).sum(), y

    def step(self, weights, batch):
        if self.microbatches > 1:
            loss = lambda weights, x: self.forward(weights, x, batch["zero"])[0]  # noqa: E731
            metrics, gradients = ml.accumulate(
                loss, weights, batch["x"], microbatches=self.microbatches, independent=True
            )
        else:
            differentiate = jax.value_and_grad(self.forward, (0, 1), has_aux=True)
            metrics, (gradients, of_batch) = differentiate(weights, batch["x"], batch["zero"])
            metrics = metrics, of_batch
        return jax.tree.map(jnp.subtract, weights, gradients), metrics

    def shape_of(self, name, shape):
        return shape

    def inputs(self):
        generator = np.random.default_rng(self.seed)

        def draw(shape):
            return generator.standard_normal(shape, np.float32).astype(self.dtype)

        jax.eval_shape(self.forward, {"first": np.zeros((), self.dtype)}, np.zeros(self.shape, self.dtype), np.int32(0))
        shapes = {"first": (self.shape[2],), **self.shapes}
        weights = {name: draw(self.shape_of(name, shape)) for name, shape in shapes.items()}
        x = draw((self.shape[0] * self.microbatches, *self.shape[1:]))
        for _ in range(self.choose.randint(1, 2) * self.special):
            x.flat[self.choose.randrange(x.size)] = self.choose.choice([np.nan, np.inf, -np.inf])
        return weights, {"x": x, "zero": np.int32(0)}

    def options(self, weights):
        choose, axes = self.choose, list(self.mesh.shape)
        options = {"update": choose.choice(["sharded", "sharded", "layerwise", "replicated"])}
        options["layouts"] = {
            f"/{name}": self.layout(choose, w.ndim) for name, w in weights.items() if choose.random() < 0.5
        }
        usual = ("data", "seq" if "seq" in axes else None, "model" if choose.random() < 0.3 else None)
        options["batch_layouts"] = {"x": choose.choice([usual, self.layout(choose, 3)])}
        if len(axes) > 1 and choose.random() < 0.2:
            options |= {"batch_axis": tuple(choose.sample(axes, 2)), "batch_layouts": None}
        if options["update"] != "replicated" and choose.random() < 0.2:
            options["state_axis"] = choose.choice(axes)
        return options

    def loop(self, weights, batch, options):
        return ml.Loop(self.step, weights, mesh=self.mesh, **options)

    def on_one_device(self, weights, batch, records):
        file = records and records / f"{self.seed}-{self.dtype}.pickle"
        if file and file.exists():
            return pickle.loads(file.read_bytes())
        results = jax.device_get(self.jitted(weights, batch))
        if file:
            file.write_bytes(pickle.dumps(results))
        return results

    def run(self, records=None):
        """Raises unless the mesh changes the weights as one device does, and gives its metrics."""
        weights, batch = self.inputs()
        expected = self.on_one_device(weights, batch, records)
        options, self.on_mesh = self.options(weights), True
        self.description = f"seed {self.seed}: {self.mesh}, {self.shape}, {list(self.used.values())}, {options}"
        loop = self.loop(weights, batch, options)
        metrics = jax.device_get(loop.step(batch))
        self.on_mesh = False
        noise = self.noise(weights, batch, expected)
        try:
            self.compare(weights, (loop.state, metrics), expected, noise)
        except AssertionError:
            # XLA has faults on one device too, so an operation at a time has the last word.
            with jax.disable_jit():
                self.compare(weights, (loop.state, metrics), jax.device_get(self.step(weights, batch)), noise)
            print(f"Seed {self.seed} agrees with one device only without jit.", file=sys.stderr)
        return loop

    def noise(self, weights, batch, expected):
        """For each result, how far one device's moves when the inputs move by a few roundings, or are in float32."""
        generator, eps = np.random.default_rng(0), float(jnp.finfo(self.dtype).eps)

        def shaken(x):
            return (
                (x * (1 + 2 * eps * generator.uniform(-1, 1, x.shape))).astype(x.dtype) if x.dtype == self.dtype else x
            )

        others = [self.jitted(*jax.tree.map(shaken, (weights, batch))) for _ in range(3)]
        if (dtype := self.dtype) != np.float32:
            self.dtype = np.dtype(np.float32)
            others.append(
                self.jitted(*jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == dtype else x, (weights, batch)))
            )
            self.dtype = dtype
        return jax.tree.map(lambda own, *rest: max(largest(wide(x) - wide(own)) for x in rest), expected, *others)

    def compare(self, weights, got, wanted, noise):
        """Relative to each leaf's own change, however small that is."""
        before = weights, jax.tree.map(np.zeros_like, wanted[1])
        rows = zip(jax.tree.leaves_with_path(got), *map(jax.tree.leaves, (wanted, before, noise)), strict=True)
        for (path, one), other, start, moves in rows:
            atol = (0.03 if self.narrow else 3e-4) * largest(wide(other) - wide(start)) + 2 * moves
            name = f"{jax.tree_util.keystr(path)} of {self.description}"
            np.testing.assert_allclose(wide(one), wide(other), rtol=0, atol=atol, err_msg=name)


def wide(array):
    return np.asarray(array, np.float64)


def largest(array):
    return np.abs(array[np.isfinite(array)]).max(initial=0)
