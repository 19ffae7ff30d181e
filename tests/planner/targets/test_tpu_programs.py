import os

import jax
import pytest

from meshloom._compiler.report.hlo import Collective, find_collectives
from meshloom._planner.targets import tpus
from meshloom._planner.targets.find import find_target
from meshloom._planner.targets.tpus import read_refusal

GROUPS = "channel_id=1, replica_groups={{0,1,2,3}}"

# The forms that the TPU compiler prints, cut down to what is read.
PROGRAM = f"""
%start (p: bf16[2,128]) -> bf16[8,128] {{
  ROOT %g.1 = bf16[8,128]{{1,0:T(8,128)(2,1)}} all-gather(%p), {GROUPS}, frontend_attributes={{chain_id="0"}}
}}
%done (p: bf16[2,128]) -> bf16[8,128] {{
  %g.2 = bf16[8,128]{{1,0:T(8,128)(2,1)S(1)}} all-gather(%p), {GROUPS}, frontend_attributes={{chain_id="0"}}
  ROOT %g.3 = bf16[8,128]{{1,0}} all-gather(%p), {GROUPS}, frontend_attributes={{chain_id="1"}}
}}
%all-reduce-scatter.1 (p: f32[8,128]) -> f32[2,128] {{
  %r = f32[8,128]{{1,0:T(8,128)}} all-reduce(%p), {GROUPS}, to_apply=%add
}}
%body (p: (s32[])) -> (s32[]) {{
  %a = bf16[8,128] fusion(%x), kind=kCustom, calls=%start
  %b = bf16[8,128] fusion(%a), kind=kCustom, calls=%done
}}
%test (p: (s32[])) -> pred[] {{
  %constant.9 = s32[]{{:T(128)}} constant(48)
  ROOT %lt = pred[]{{:T(512)}} compare(%counter, %constant.9), direction=LT
}}
ENTRY %main (p: f32[]) -> f32[] {{
  %loop = (s32[]) while(%tuple), condition=%test, body=%body
  %c = f32[2,128] fusion(%y), kind=kCustom, calls=%all-reduce-scatter.1
  %d = (f32[4], f32[4], u32[]{{:S(2)}}) collective-permute-start(%z), source_target_pairs={{{{1,0}}}}
  %e = f32[4] collective-permute-done(%d)
}}
"""


def test_fused_and_asynchronous_collectives_count_once_a_trip():
    assert find_collectives(PROGRAM, {"data": 4}) == [
        Collective("all-gather", "bf16", 2048, 4, 2 * 48, True, ("data",), "XLA", hidden=True),
        Collective("collective-permute", "f32", 16, 2, 1, False, ("data",), "XLA"),
        Collective("reduce-scatter", "f32", 4096, 4, 1, False, ("data",), "XLA"),
    ]


# The GPU compiler merges several arrays into one asynchronous collective, whose result repeats its operands.
ON_A_GPU = f"""
ENTRY %main (p: f32[]) -> f32[] {{
  %a = ((f32[512,1024], f32[512,1024]), (f32[2048,1024]{{1,0}}, f32[2048,1024])) all-gather-start(%x, %y), {GROUPS}
  %b = ((f32[4096,1024]{{1,0}}), f32[1024,1024]{{1,0}}) reduce-scatter-start(%z), {GROUPS}
  %c = (f32[1024,1024], f32[3072,1024]) all-reduce-start(%x, %y), {GROUPS}
}}
"""


def test_asynchronous_collectives_of_a_gpu_have_their_true_sizes():
    found = find_collectives(ON_A_GPU, {"replica": 2, "data": 4})
    assert [(c.kind, c.bytes / 2**20, c.sent_bytes / 2**20, c.axes) for c in found] == [
        ("all-gather", 16, 12, ("data",)),
        ("all-reduce", 16, 24, ("data",)),
        ("reduce-scatter", 16, 12, ("data",)),
    ]


def test_the_metadata_query_is_off_only_while_libtpu_loads(monkeypatch):
    seen = []

    def describe(*args, **options):
        seen.append(os.environ.get("TPU_SKIP_MDS_QUERY"))
        raise jax.errors.JaxRuntimeError("no such slice")

    monkeypatch.setattr(tpus.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(tpus.topologies, "get_topology_desc", describe)
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    with pytest.raises(ValueError, match="does not take 'v5e:2x4': no such slice"):
        find_target("v5e:2x4")
    assert seen == ["1"]
    assert "TPU_SKIP_MDS_QUERY" not in os.environ, "a TPU VM would not find its other hosts"


def test_only_a_shortage_of_main_memory_is_a_refusal():
    assert read_refusal("Ran out of memory in memory space hbm. Used 1.50T of 512.00M hbm.") == (
        3 * 2**39,
        2**29,
    )
    assert read_refusal("Ran out of memory in memory space vmem. Used 130.00M of 128.00M vmem.") is None
