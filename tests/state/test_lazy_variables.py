from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import meshloom as ml
from meshloom._state import cell
from meshloom._state.scope import trace
from meshloom._state.variable import backing_of


@pytest.fixture
def compiled(monkeypatch):
    """Every program that creates variables from here on, compiled."""
    monkeypatch.setattr(cell, "_lazy", WeakKeyDictionary())  # Or earlier tests' variables would come along.
    programs, jit = [], jax.jit

    def recording(fn, **options):
        if getattr(fn, "__name__", "") != "make_all":
            return jit(fn, **options)

        def run(*buffers):
            programs.append(jit(fn, **options).lower(*buffers).compile())
            return programs[-1](*buffers)

        return run

    monkeypatch.setattr(jax, "jit", recording)
    return programs


@pytest.mark.many_programs
@pytest.mark.parametrize(
    "use",
    [
        lambda v: v.components,
        lambda v: v.assign(0),
        lambda v: jax.tree.leaves(v),
        lambda v: ml.replicate(lambda: v.value, v.layout.mesh)(),
    ],
)
def test_any_first_use_creates_all_in_one_call(use, compiled):
    mesh = ml.Mesh("data:2")
    first = ml.Variable(lambda: jnp.ones(2), mesh=mesh)
    others = [
        ml.Variable(lambda: jnp.full(3, value) * first[0], mesh=mesh, layout=("data",))  # noqa: B023
        for value in (2, 3)
    ]
    assert (first.shape, others[0].dtype, compiled) == ((2,), np.float32, [])
    use(first)
    assert not any(backing_of(variable).cell.pending for variable in others)
    assert_array_equal([variable.value for variable in others], [[2, 2, 2], [3, 3, 3]])
    assert len(compiled) == 1
    assert [backing_of(variable).cell.conversions for variable in others] == [0, 0]


def test_an_initializer_sees_another_variable_as_it_was():
    weight = ml.Variable([1.0, 2.0], mesh=ml.Mesh("data:2"))
    average = ml.Variable(lambda: weight.value, mesh=ml.Mesh("data:3"), synchronization="on_read")
    weight.assign(0)
    assert_array_equal(average.components, [[1, 2]] * 3)


@pytest.mark.many_programs
def test_a_seed_gives_the_same_values_on_any_mesh():
    def draw():
        return jax.random.uniform(jax.random.key(7), (11, 5))

    variable = ml.Variable(draw, mesh=ml.Mesh("data:3,model:2"), layout=("data", "model"))
    assert_array_equal(variable.value, ml.Variable(draw, mesh=ml.Mesh("data:1")).value)


def test_restoring_first_skips_the_initializer(tmp_path):
    runs = []

    def initializer(name):
        jax.debug.callback(lambda: runs.append(name))
        return jnp.zeros(3)

    mesh = ml.Mesh("data:2")
    ml.save(tmp_path / "saved", {"w": np.float32([1, 2, 3])})
    restored = ml.Variable(lambda: initializer("restored"), mesh=mesh, layout=("data",))
    other = ml.Variable(lambda: initializer("other"), mesh=mesh)
    restored.restore(tmp_path / "saved", "w")
    assert_array_equal([restored.value, other.value], [[1, 2, 3], [0, 0, 0]])
    jax.effects_barrier()
    assert set(runs) == {"other"}


def test_a_state_function_may_make_variables_without_running_them(compiled):
    mesh = ml.Mesh("data:2")
    outer = ml.Variable(lambda: jnp.ones(3), mesh=mesh)
    made = {}

    def make_state():
        scale = jnp.ones(()) * 2
        made.update(
            outer=outer,
            lazy=ml.Variable(lambda: jnp.full(3, 3.0), mesh=mesh),
            host=ml.Variable(np.full(3, 4.0), mesh=mesh),
            traced=ml.Variable(lambda: jnp.full(3, scale), mesh=mesh),
        )
        return optax.adam(0.1).init(made)

    traced = trace(make_state, [], ())
    assert set(traced.cells) == {backing_of(made[name]).cell for name in ("outer", "lazy", "host")}
    assert (backing_of(made["traced"]).cell, compiled) == (None, [])
    cell.create(traced.cells)
    assert len(compiled[0].output_shardings) == 2


def test_no_device_holds_a_64_mb_table_whole(compiled, tmp_path):
    shape, share = (16385, 1024), 2049 * 1024 * 4
    layout = ml.Layout(ml.Mesh("data:8"), ("data", None))

    def rows():
        return jnp.broadcast_to(jnp.arange(shape[0], dtype=jnp.float32)[:, None], shape)

    earlier = {id(array): array for array in jax.live_arrays()}
    made = ml.Variable(rows, layout=layout)
    made.scatter_add([16384], 1)
    memory = compiled[0].memory_analysis()
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes <= 3 * share
    ml.save(tmp_path / "table", {"table": made})
    loaded = ml.Variable(rows, layout=layout)
    loaded.restore(tmp_path / "table", "table")
    from_host = ml.Variable(loaded.value, layout=layout)
    slots = optax.trace(0.9).init(from_host)
    assert_array_equal(from_host.value[-2:, 0], [16383, 16385])
    assert slots.trace.shape == shape
    new = [array for array in jax.live_arrays() if id(array) not in earlier]
    assert max(shard.data.nbytes for array in new for shard in array.addressable_shards) == share
