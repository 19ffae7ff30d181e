"""GPUs. The kernels and the figures are for NVIDIA's."""

import jax

from meshloom._compiler.backends import Backend

# XLA then gathers the next layer's weights while a scan runs this one.
_PREFETCH: dict[str, object] = (
    {"xla_gpu_enable_pipelined_all_gather": True}
    if jax.__version_info__ < (0, 11, 1)
    else {"xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON"}
)
# It runs one collective at a time, so a layer's weights hide best as few messages. Gradients are twice as wide.
_JOINED_BYTES = 2**27

BACKEND = Backend(
    ("gpu", "cuda"),
    has_bfloat16=lambda gpu: "cuda" not in gpu.client.platform_version.lower() or float(gpu.compute_capability) >= 8,
    sends_ragged=True,
    least_piece_flops=2**32,  # Some microseconds, as a launch takes.
    prefetches=True,
    attention="flash",
    options={
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_all_gather_combine_threshold_bytes": _JOINED_BYTES,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 2 * _JOINED_BYTES,
        **_PREFETCH,
    },
    # XLA times its Triton products against cuBLAS. With no GPU to time on, it takes one that may not compile.
    options_if_absent={"xla_gpu_enable_triton_gemm": False},
    product_error=2.0**-11,  # TF32
    pinned=("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64),
    overlaps_links=True,
    network_hop_seconds=5e-6,
    float32_rate=0.5,
)
