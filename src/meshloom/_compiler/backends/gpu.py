"""GPUs. The kernels and the figures are for NVIDIA's."""

from meshloom._compiler.backends import Backend

BACKEND = Backend(
    ("gpu", "cuda"),
    has_bfloat16=lambda gpu: "cuda" not in gpu.client.platform_version.lower() or float(gpu.compute_capability) >= 8,
    sends_ragged=True,
    least_piece_flops=2**32,  # Some microseconds, as a launch takes.
    attention="flash",
    options={"xla_gpu_enable_latency_hiding_scheduler": True},
    # XLA times its Triton products against cuBLAS. With no GPU to time on, it takes one that may not compile.
    options_if_absent={"xla_gpu_enable_triton_gemm": False},
    product_error=2.0**-11,  # TF32
    pinned=("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64),
    overlaps_links=True,
    network_hop_seconds=5e-6,
    float32_rate=0.5,
)
