import numpy as np
import pytest
from checkpoint_helpers import noise

import meshloom as ml
from meshloom._checkpoint.io.renaming import renamed

NAMES = ["enc/0/w", "enc/10/w", "encore", "h.0.bias"]


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"enc": "params/e"}, ["params/e/0/w", "params/e/10/w", "encore", "h.0.bias"]),
        ({"enc/": ""}, ["0/w", "10/w", "encore", "h.0.bias"]),
        ({"enc/0/w": "enc/10/w", "enc/10/w": "enc/0/w"}, ["enc/10/w", "enc/0/w", "encore", "h.0.bias"]),
        ({"h.*.*": "h/*/*", "enc/*/w": "*/kernel"}, ["0/kernel", "10/kernel", "encore", "h/0/bias"]),
        ({"w": "kernel"}, ["enc/0/kernel", "enc/10/kernel", "encore", "h.0.bias"]),
        ({"0": "first", "1*/w": "last/*"}, ["enc/first/w", "enc/last/0", "encore", "h.0.bias"]),
        ({"enc": None, "*": "p/*"}, [None, None, "p/encore", "p/h.0.bias"]),
        (lambda name: name.replace(".", "/") if "." in name else None, [None, None, None, "h/0/bias"]),
    ],
)
def test_new_names(rename, expected):
    pairs = zip(expected, NAMES, strict=True)
    assert renamed({name: name for name in NAMES}, rename) == {new: old for new, old in pairs if new}


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"en": "x"}, "'en' matches none"),
        ({"bias": "b"}, "'bias' matches none"),
        ({"enc": "a", "enc/0": "b"}, "Put it first"),
        ({"enc/*/w": "w"}, "'enc/0/w' and 'enc/10/w' would both be named 'w'"),
        ({"h.0.bias": "encore"}, "would both be named"),
        (lambda name: "w", "would both be named"),
        ({"enc": "*"}, r"more \*"),
        ({"*": None}, "every array"),
        ({"enc": 3}, "maps names to names"),
        (len, "gives 7 for 'enc/0/w'"),
        ("enc=x", "takes a dict"),
    ],
)
def test_mistakes(rename, message):
    with pytest.raises(ml.CheckpointError, match=message):
        renamed(dict.fromkeys(NAMES), rename)


def test_a_loop_restored_under_new_names_saves_under_them(tmp_path):
    """The leaves are large enough for the next step to take over their files."""
    a, b = noise(200, 100), noise(200, 100, seed=1)
    loop = ml.Loop(lambda state, _: (state, None), {"a": a * 0, "b": b * 0}, mesh=ml.Mesh("data:2"))
    with ml.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"a": a, "b": b})
        manager.wait()
        loop.restore(tmp_path, rename={"a": "b", "b": "a"})
        manager.save(2, loop)
    np.testing.assert_equal(ml.restore(tmp_path), {"a": b, "b": a})
    np.testing.assert_equal(ml.restore(tmp_path, rename={"a": None}), {"b": a})
