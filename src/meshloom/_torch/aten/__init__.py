"""ATen's operations in JAX, with PyTorch's choice of gradient wherever there is more than one."""

from meshloom._torch.aten import (  # noqa: F401
    attention,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)

DECOMPOSED = frozenset(
    """
    addcdiv addcmul addmv addr baddbmm block_diag channel_shuffle deg2rad diag_embed dist frac
    heaviside im2col lerp linalg_cross multi_margin_loss nansum narrow_copy pixel_shuffle pixel_unshuffle rad2deg rot90
    linspace logspace soft_margin_loss trace _euclidean_dist _unsafe_index _unsafe_index_put
    """.split()  # noqa: SIM905
)
"""Operations with a gradient formula of their own, for which PyTorch's decomposition is tested to give the same.

One that PyTorch itself differentiates by its parts, or that has no gradient, is decomposed without being listed.
"""
