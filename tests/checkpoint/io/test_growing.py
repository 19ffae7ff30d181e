"""A restore into leaves that are larger than they were saved."""

import jax
import numpy as np
import pytest
from checkpoint_helpers import noise
from hypothesis import given, settings
from hypothesis import strategies as st

import meshloom as ml

SIZES = st.tuples(st.integers(1, 9), st.integers(1, 9))


@settings(max_examples=10)
@given(SIZES, SIZES, st.sampled_from([("model", None), (None, "model"), ("model", "data")]))
def test_the_saved_values_fill_the_start_on_any_layout_and_the_next_save_has_all(tmp_path_factory, shape, more, layout):
    folder, saved = tmp_path_factory.mktemp("grown"), noise(*shape)
    first = noise(shape[0] + more[0], shape[1] + more[1] - 1, seed=1)
    expected = first.copy()
    expected[: shape[0], : shape[1]] = saved
    state = {"net": {"table": first}}
    loop = ml.Loop(lambda state, _: (state, None), state, mesh=ml.Mesh("data:2,model:3"), layouts={"table": layout})
    with ml.CheckpointManager(folder) as manager:
        manager.save(1, {"net": {"table": saved}})
        manager.wait()
        for like in (state, jax.device_put(state)):
            np.testing.assert_array_equal(ml.restore(folder, like, grow=True)["net"]["table"], expected)
        loop.restore(folder, grow="table")
        manager.save(2, loop)
    np.testing.assert_array_equal(ml.restore(folder)["net/table"], expected)


@pytest.mark.parametrize(
    ("like", "grow", "message"),
    [
        (noise(4, 2), False, "pass grow="),
        (noise(4, 2), ["b"], "pass grow="),
        (noise(4, 1), True, r"saved with shape \(3, 2\)"),
        (noise(4, 2), ["c"], "'c' of grow= matches no leaf"),
        (jax.ShapeDtypeStruct((4, 2), np.float32), True, "only a shape"),
    ],
)
def test_only_the_named_leaves_grow_and_none_shrinks(tmp_path, like, grow, message):
    ml.save(tmp_path, {"a": noise(3, 2), "b": noise(2)})
    with pytest.raises(ml.CheckpointError, match=message):
        ml.restore(tmp_path, {"a": like, "b": noise(2)}, grow=grow)
