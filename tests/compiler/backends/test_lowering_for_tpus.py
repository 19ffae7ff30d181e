"""Programs for TPUs as far as JAX takes them with no libtpu: to StableHLO, with the Pallas kernels lowered."""

import base64
import json
import re
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from recommenders import OPTIMIZERS, clicks, in_bfloat16, job

import meshloom as ml
from meshloom._compiler.strategy import Strategy
from meshloom._feeds.batches import Batch
from meshloom._layout.mesh import compiling_for
from meshloom._loop.builder import Builder

SPLASH = {"fwd", "dq", "dkv"}


class Client:
    platform, platform_version, runtime_type = "tpu", "", ""

    def process_index(self):
        return 0


@dataclass(frozen=True, eq=False)
class Chip:
    """What JAX and Meshloom ask of a v5e before they compile for it."""

    id: int
    process_index: int
    coords: tuple
    slice_index: int
    platform, device_kind, core_on_chip, num_cores, client = "tpu", "TPU v5 lite", 0, 1, Client()

    def default_memory(self):
        return SimpleNamespace(kind="device")

    def addressable_memories(self):
        return [self.default_memory()]


def mesh_on(name, axes, slices=1):
    hosts = ml.Topology.named(name).device_coordinates.tolist()
    places = [(host, tuple(x[:3]), host // len(hosts)) for host, points in enumerate(hosts * slices) for x in points]
    return ml.Mesh(axes, devices=[Chip(number, *place) for number, place in enumerate(places)])


def lowered(mesh, step, state, batch, **options):
    """The operations of the program that a loop would compile. Each has its kind, result types and attributes."""
    program = Builder(step, state, Strategy(mesh, **options)).training(Batch.of(batch)).program
    state = [[program.formats[i].stored for i in group] for group in (program.written, program.kept)]
    with compiling_for(program.mesh):
        module = jax.jit(program.once).lower(*state, [format.stored for format in program.inputs]).compiler_ir()

    def walk(operation):
        types = [str(result.type).removeprefix("tensor<").removesuffix(">") for result in operation.results]
        yield SimpleNamespace(kind=operation.name.removeprefix("stablehlo."), types=types, has=operation.attributes)
        for inner in (x for region in operation.regions for block in region.blocks for x in block.operations):
            yield from walk(inner.operation)

    return list(walk(module.operation))


def results(operations, kind):
    return [type for x in operations if x.kind == kind for type in x.types]


def kernels(operations):
    names = (x.has["kernel_name"].value for x in operations if "kernel_name" in x.has)
    return {found[1] if (found := re.match("splash_mha_([a-z]+)", name)) else "experts" for name in names}


def makers(operations, pattern):
    """The kinds of operation that have a result of such a type, other than the whole program."""
    return {x.kind for x in operations for type in x.types if re.match(pattern, type)} - {"sdy.manual_computation"}


def sides_of_scatters(operations, mesh):
    """For each reduce-scatter: its result, and on which of x, y and the slice the chips of a group differ."""
    places = np.array([(*chip.coords[:2], chip.slice_index) for chip in mesh.devices.flat])
    for x in (x for x in operations if x.kind == "reduce_scatter"):
        groups = [
            list(map(int, group.split(","))) for group in re.findall(r"\[([\d, ]+)\]", str(x.has["replica_groups"]))
        ]
        differ = np.ptp(places[groups], axis=1).any(0)
        yield x.types[0], "+".join(np.array(["x", "y", "slice"])[differ])


def llama_job(rows, tokens, *, vocabulary=256, layers=2, microbatches=1, dtype="bfloat16", **options):
    model = ml.models.Llama(vocabulary, tokens, 128, layers, 2, stacked=True, compute_dtype=dtype, **options)

    def step(params, ids):
        loss, gradients = ml.accumulate(model.loss, params, ids, microbatches=microbatches)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients), loss

    return step, lambda: model.init(jax.random.key(0)), jax.ShapeDtypeStruct((rows, tokens + 1), np.int32)


@pytest.mark.parametrize(("tokens", "expected"), [(256, SPLASH), (200, set())])
def test_attention_round_a_ring_takes_splash_where_the_shape_allows(tokens, expected):
    def step(gain, x):
        return gain - jax.grad(lambda gain: ml.attention(x * gain, x[:, :, :1], x[:, :, 1:]).sum())(gain), None

    mesh, batch = mesh_on("v5e:2x2", "data:2,seq:2"), jax.ShapeDtypeStruct((2, tokens, 2, 64), jnp.bfloat16)
    found = lowered(mesh, step, lambda: jnp.ones(64, jnp.bfloat16), batch, batch_layouts={"*": ("data", "seq")})
    assert kernels(found) == expected
    assert f"1x{tokens // 2}x1x64xbf16" in results(found, "collective_permute")


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "highest"), ("float32", "high")])
def test_kernels_get_a_precision_that_they_have(dtype, precision):
    with jax.default_matmul_precision(precision):
        found = lowered(mesh_on("v5e:2x2", "data:4"), *llama_job(4, 128, dtype=dtype, experts=2, hidden=128))
    assert kernels(found) == SPLASH | ({"experts"} if dtype == "bfloat16" else set())
    configs = [json.loads(x.has["backend_config"].value) for x in found if "kernel_name" in x.has]
    bodies = [base64.b64decode(config["custom_call_config"]["body"]) for config in configs]
    assert {b"contract_precision<fp32>" in body for body in bodies} == {dtype == "float32"}


def test_with_64_bit_types_on_no_kernel_is_used():
    with jax.enable_x64():
        found = lowered(mesh_on("v5e:2x2", "data:4"), *llama_job(4, 128, experts=2, hidden=128))
    assert results(found, "dot_general") and not kernels(found)


@pytest.mark.parametrize(
    ("name", "slices", "expected"),
    [
        ("v5e:4x4", 1, [("400x1024xbf16", "x"), ("100x1024xf32", "y")]),
        ("v5e:2x4", 1, [("400x1024xbf16", "y"), ("200x1024xf32", "x")]),
        ("v5e:2x2", 4, [("800x1024xbf16", "x"), ("400x1024xf32", "y"), ("100x1024xf32", "slice")]),
    ],
)
def test_a_gradient_is_scattered_a_side_at_a_time_and_between_slices_last(name, slices, expected):
    def step(w, x):
        return w - jax.grad(lambda w: jnp.square((x @ w.astype(x.dtype)).astype(np.float32)).sum())(w), None

    mesh, batch = mesh_on(name, "data:-1", slices), jax.ShapeDtypeStruct((128, 1600), jnp.bfloat16)
    found = lowered(mesh, step, lambda: jnp.zeros((1600, 1024)), batch)
    assert list(sides_of_scatters(found, mesh)) == expected and not results(found, "all_reduce")


def test_two_slices_that_are_replicas_sum_only_their_shards():
    mesh = mesh_on("v5e:2x2", "replica:2,data:4", slices=2)
    step, state, batch = llama_job(8, 128)
    found = lowered(mesh, step, state, batch, batch_axis=("replica", "data"), state_axis="data", update="layerwise")
    assert {side for _, side in sides_of_scatters(found, mesh)} == {"x", "y"}
    shapes = jax.tree.leaves(jax.eval_shape(state))
    summed = sum(np.prod([int(n) for n in type.split("x")[:-1]]) for type in results(found, "all_reduce"))
    assert 0 < summed < 1.1 * sum(x.size for x in shapes) / 4


def test_a_pipeline_hands_on_activations_and_has_its_kernels():
    mesh = mesh_on("v5e:2x2", "stage:2,data:2")
    found = lowered(mesh, *llama_job(8, 128, layers=6, microbatches=4), layouts={"layers": ("stage",)})
    assert kernels(found) == SPLASH and "1x128x128xbf16" in results(found, "collective_permute")
    assert makers(found, r"3x\d+x\d+x") and not makers(found, r"6x\d+x\d+x"), "a stage holds its own three layers"


@pytest.mark.parametrize(("rows", "is_gathered"), [(16, True), (8, False)])
def test_a_table_is_gathered_for_more_ids_than_it_has_rows(rows, is_gathered):
    found = lowered(mesh_on("v5e:2x4", "data:8"), *llama_job(rows, 128, vocabulary=1031))
    assert bool(results(found, "all_to_all")) != is_gathered
    assert ("1031x128xf32" in results(found, "scatter")) == is_gathered


def test_an_update_of_rows_makes_nothing_as_large_as_a_table():
    labels = {"items": "adagrad", "users": "lazy adam", "dense": "sgd"}
    optimizer = optax.multi_transform(OPTIMIZERS, labels)

    def state():
        params = {"items": jnp.ones((800_000, 32)), "users": jnp.ones((800_000, 32)), "dense": jnp.ones(32)}
        return {"params": params, "slots": optimizer.init(params)}

    step, _ = job(optimizer, in_bfloat16, dict.fromkeys(labels, np.ones(1, np.float32)))
    found = lowered(mesh_on("v5e:2x4", "data:8"), step, state, clicks(1, 64)[0])
    # The loop writes every row, in place too, if the step finds that it must.
    assert makers(found, "[18]00000x") == {"scatter", "while"}
