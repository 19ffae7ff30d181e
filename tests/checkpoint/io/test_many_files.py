import jax
import numpy as np

import meshloom as ml


def test_a_checkpoint_that_is_flushed_in_bulk_restores(tmp_path):
    tree = {f"w{i}": np.full(3, i) for i in range(520)}
    ml.save(tmp_path / "saved", tree)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) > 1024
    jax.tree.map(np.testing.assert_array_equal, ml.restore(tmp_path / "saved"), tree)
