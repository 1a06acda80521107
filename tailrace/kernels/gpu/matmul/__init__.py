"""Matrix products and convolutions."""

from tailrace.kernels.gpu.matmul import matmul, tiles

__all__ = ["matmul", "tiles"]
