"""Matrix products and convolutions."""

from tailrace.kernels.gpu.products import convolution, matmul

__all__ = ["convolution", "matmul"]
