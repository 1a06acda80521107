"""Matrix products and convolutions. They differ in where rows come from, and share one multiplication.

    matmul.py, convolution.py, winograd.py     the kernels; patches.py has Winograd's arithmetic
    blocks.py                                  from a block's rows to its epilogue
    tiles.py, amx.py                           sums in registers, swept over a block in the cache
    operands.py, slabs.py                      what they read, and in which pieces
    weights.py, packing.py                     the right-hand matrix, and the tile that suits it
    grid.py                                    blocks, dealt to threads

Each sum is added up in an order that depends on neither the blocks nor the threads. Halves,
whether the graph's or those to which the session's precision rounds, are added up in float32.
"""

from tailrace.kernels.cpu.matmul import convolution, matmul

__all__ = ["convolution", "matmul"]
