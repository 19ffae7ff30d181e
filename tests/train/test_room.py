"""What `train` chooses from the size of a model and of a device."""

from importlib.util import find_spec

import pytest

import meshloom as ml
from meshloom._planner.targets.find import find_target
from meshloom._train.memory import Room

pytestmark = pytest.mark.skipif(find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra")


@pytest.mark.parametrize(
    ("axes", "weights", "needs", "prefers"),
    [
        ("data:8", 8e9, True, True),
        ("data:2,model:4", 8e9, False, True),
        ("data:8", 1e8, False, False),
        ("data:1,model:8", 7e10, False, False),
        ("data:4,stage:2", 7e10, False, False),
    ],
)
def test_gpus_gather_a_layer_at_a_time_for_room_or_to_hide_the_traffic(axes, weights, needs, prefers):
    model = ml.models.Llama.named("llama-3-8b", stacked=True, compute_dtype="bfloat16")
    room = Room(model, ml.Mesh(axes, devices=find_target("h100:8").devices), 15 * 2**30, 15 * 2**30)
    assert (room.needs_layerwise(weights, 0), room.prefers_layerwise(weights)) == (needs, prefers)
