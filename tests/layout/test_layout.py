import json
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import meshloom as ml
from meshloom import Layout
from meshloom._layout.shardings import sharding_of

DATA = Path(__file__).parents[1] / "data" / "placement"
OP_SHARDINGS, DTENSOR, PARTITIONS = (
    json.loads((DATA / f"{name}.json").read_text()) for name in ("op_sharding", "layouts", "infeed_partition")
)


def arange(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


def held(array, devices):
    shards = {shard.device: shard.data for shard in getattr(array, "_buffer", array).addressable_shards}
    return [np.asarray(shards[device]) for device in devices]


@pytest.mark.parametrize("case", OP_SHARDINGS["cases"])
def test_op_sharding_has_tensorflows_bytes(case):
    op, args = case["op"], case["args"]
    make = getattr(Layout, {"replicate": "replicated", "assign_device": "on_device"}.get(op, op))
    if "error" not in case:
        data, layout, fields = bytes.fromhex(case["serialized_hex"]), make(**args), case["fields"]
        assert layout.to_op_sharding() == data
        assert Layout.from_op_sharding(data) == layout
        assert Layout.from_op_sharding(data).to_op_sharding() == data
        groups = fields["replicate_on_last_tile_dim"] + len(fields["last_tile_dims"])
        counts = case["tile_shape"][: len(case["tile_shape"]) - groups] if fields["type"] == "OTHER" else []
        assert list(layout.tile_counts) == counts
        assert str(layout).startswith(repr(layout))
    elif op == "split" and case["error"] == "ValueError":  # More devices than rows.
        assert make(**args).tile_counts[args["split_dimension"]] == args["num_devices"]
    elif op == "mesh_split" and case["error"] == "TypeError":  # A scalar.
        assert make(**args) == Layout.partial_tile(np.ravel(args["device_mesh"]))
    else:
        with pytest.raises(ValueError):
            make(**args)


@pytest.mark.parametrize("case", DTENSOR["cases"])
def test_dtensor_layouts_hold_the_same_components(case):
    recorded = DTENSOR["meshes"][case["mesh"]]
    specs = "".join(f"{spec}," for spec in case["sharding_specs"])
    text = case.get("layout_string", f"sharding_specs:{specs} mesh:{recorded['mesh_string']}")
    if case.get("error") == "ValueError":
        with pytest.raises(ValueError, match="axis"):
            Layout.from_dtensor(text)
        return
    layout, array = Layout.from_dtensor(text), arange(*case["shape"])
    assert [f"CPU:{device.id}" for device in layout.mesh.devices.flat] == recorded["devices"]
    assert layout.to_dtensor() == text
    renamed = text.replace(" mesh:", " mesh:mine")
    assert Layout.from_dtensor(renamed).to_dtensor() == renamed
    placed = layout.place(array)
    pieces = layout.unpack(placed)
    np.testing.assert_array_equal(layout.pack(pieces), array)
    if "components" in case:
        assert [piece.tolist() for piece in pieces] == case["components"]
        assert [piece.tolist() for piece in held(placed, layout.mesh.devices.flat)] == case["components"]


@pytest.mark.parametrize(
    "layout",
    [
        Layout(ml.Mesh("data:1,model:3", devices=jax.devices()[::-2]), (None, ("data", "model"))),
        Layout(ml.Mesh("data:2,model:2"), ("model",)),
        Layout.replicated(),
        Layout.on_device(5),
        Layout.tile([[3, 0], [1, 2]]),
        Layout.mesh_split([[0, 1, 2], [3, 4, 5]], [1, -1]),
    ],
    ids=repr,
)
def test_a_dtensor_string_puts_each_tile_on_the_same_device(layout):
    text = layout.to_dtensor(ndim=2)
    assert text.split()[0].count(",") == 2
    ours, theirs = (each.to_sharding().devices_indices_map((6, 6)) for each in (layout, Layout.from_dtensor(text)))
    assert ours == theirs


@pytest.mark.parametrize("case", PARTITIONS["cases"])
def test_partition_matches_tensorflow(case):
    array, dims = arange(*case["shape"]), case["dims"]
    if dims and set(dims) != {1} and (len(dims) != array.ndim or min(dims) < 1):
        with pytest.raises(ValueError, match="dims"):
            ml.partition(array, dims)
        return
    found = [
        {"shape": list(piece.shape), "first": piece.flat[0] if piece.size else None, "sum": piece.sum()}
        for piece in ml.partition(array, dims)
    ]
    assert found == case["pieces"]


def test_last_tiles_are_short_or_empty():
    assert Layout.tile(arange(4, 2)).unpack(arange(14, 5))[-1].shape == (2, 2)
    assert Layout.tile(arange(4, 1)).unpack(arange(5, 5))[-1].shape == (0, 5)
    table = Layout(ml.Mesh("data:8"), ("data", None)).place(arange(17, 16))
    assert {len(piece) for piece in held(table, jax.devices())} == {3}


def test_a_vector_of_two_over_two_axes_is_covered_once():
    layout = Layout(ml.Mesh("x:2,y:4"), (("x", "y"),))
    assert [piece.tolist() for piece in layout.unpack(layout.place([5, 7]))] == [[5], [7], *[[]] * 6]


def test_the_iota_form_is_read_and_kept():
    data = bytes.fromhex("08031a0204024a02020452020100")  # devices=[4,2]<=[2,4]T(1,0)
    layout = Layout.from_op_sharding(data)
    assert layout == Layout.tile([[0, 4], [1, 5], [2, 6], [3, 7]])
    assert layout.to_op_sharding() == data


@pytest.mark.many_programs
@given(st.permutations(range(8)), st.permutations([0, 1, 2, -1]), st.tuples(*[st.integers(0, 5)] * 2))
def test_any_permutation_puts_each_tile_on_its_device(order, mapping, shape):
    layout, array = Layout.mesh_split(np.reshape(order, (2, 2, 2)), mapping[:2]), arange(*shape) + 1
    pieces = layout.unpack(array)
    packed = layout.pack(pieces)
    np.testing.assert_array_equal(packed, array)
    for piece, tile in zip(pieces, held(packed, jax.devices()), strict=True):
        np.testing.assert_array_equal(tile[: piece.shape[0], : piece.shape[1]], piece)


@pytest.mark.parametrize("spec", [("c", "a"), (("b", "a"), None), (None, ("c", "a", "b")), (None, None)])
def test_named_layouts_convert_both_ways(spec):
    mesh = ml.Mesh("a:2,b:2,c:2", devices=jax.devices()[::-1])
    layout, sharding = Layout(mesh, spec), NamedSharding(mesh.jax_mesh, PartitionSpec(*spec))
    assert layout.to_sharding() == sharding
    assert Layout.from_sharding(sharding) == layout
    assert Layout.from_op_sharding(layout.to_op_sharding()).to_sharding(mesh=mesh) == sharding


def test_one_device_converts_both_ways():
    layout = Layout.from_sharding(jax.device_put(1, jax.devices()[3]).sharding)
    assert layout == Layout.on_device(3)
    assert layout.place(arange(2, 3)).devices() == {jax.devices()[3]}


def test_arrays_move_between_layouts_and_meshes():
    wide, narrow = ml.Mesh("x:2,y:4"), ml.Mesh("z:3", devices=jax.devices()[5:])
    array = moved = arange(7, 6)
    for layout in (
        Layout(wide, ("y", "x")),
        Layout(wide, (None, "x")),
        Layout(narrow, ("z",)),
        Layout.replicated(),
    ):
        moved = layout.place(moved)
        np.testing.assert_array_equal(moved, array)
        assert getattr(moved, "_buffer", moved).sharding == sharding_of(layout, 2)
    keys = jax.random.split(jax.random.key(0), 4)
    np.testing.assert_array_equal(jax.random.key_data(Layout(wide, ("y",)).place(keys)), jax.random.key_data(keys))


def test_a_layout_prints_who_holds_what():
    assert str(Layout(ml.Mesh("x:2,y:2"), (None, "y"))).splitlines() == [
        "Layout(Mesh('x:2,y:2'), (None, 'y'))",
        "+-----+-----+",
        "| 0,2 | 1,3 |",
        "+-----+-----+",
    ]
    assert "tiles [1, :, :]\n+---+---+\n| 4 | 5 |" in str(Layout.tile(arange(2, 2, 2)))


PAIR = Layout.tile([0, 1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Layout.tile([0, 0]), "distinct"),
        (lambda: Layout.tile([0.5]), "array of their numbers"),
        (lambda: Layout.on_device(-1), "not negative"),
        (lambda: Layout.split([4], 0, 10**12), "limit"),
        (lambda: Layout.from_op_sharding(b"\x08\x03\x1a\x05"), "not a serialized OpSharding"),
        (lambda: Layout.from_op_sharding(b"\x08\x02"), "one array"),
        (lambda: Layout.from_op_sharding(bytes.fromhex("08031a010322020001")), "a device for each"),
        (lambda: Layout.from_dtensor("x,y"), "not a DTensor layout"),
        (lambda: Layout(ml.Mesh("a:2,b:2"), (("a", "b"),)).to_dtensor(), "over one axis"),
        (lambda: Layout(ml.Mesh("unsharded:2"), ()).to_dtensor(), "another name"),
        (lambda: PAIR.to_dtensor(ndim=0), "array has 0"),
        (lambda: Layout.manual().to_sharding(), "JAX cannot express"),
        (lambda: Layout.on_device(217).to_sharding(), "only devices 0 to 7"),
        (lambda: PAIR.place(1.0), "array has 0"),
        (lambda: PAIR.place([1, 2**40]), "do not fit int32"),
        (lambda: PAIR.pack([arange(2)]), "2 devices, but there are 1"),
        (lambda: PAIR.pack([arange(1), arange(3)]), "only the last are shorter"),
        (lambda: PAIR.pack([arange(2), np.zeros(2)]), "must be int32"),
        (lambda: Layout.partial_tile([[0, 1]]).pack([arange(2), -arange(2)]), "Copies must be equal"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_an_array_on_explicit_axes_is_placed_in_unequal_tiles():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
    array = jax.device_put(np.arange(6), jax.NamedSharding(mesh, jax.P("a")))
    np.testing.assert_array_equal(ml.Layout(ml.Mesh("data:4"), ("data",)).place(array), np.arange(6))
