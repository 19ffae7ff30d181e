"""A sample of the sweep in benchmarks/architectures.py."""

import pytest

pytest.importorskip("torch")
import architectures

pytestmark = pytest.mark.pytorch
TASKS = {name: task for task, name in architectures.CASES}


@pytest.mark.parametrize("name", ["olmoe", "t5", "resnet"])
def test_the_loss_and_gradients_are_pytorchs_on_one_device_and_a_mesh(name):
    assert architectures.outcome(TASKS[name], name) == ("equal", "")
