"""Native kernels for NVIDIA GPUs. Each is a function in a `.cu` file, launched by the Python beside it.

device.py                      what a session sees
source.py, grids.py            how a kernel is named and called, and how its launch is sized
attention/, fusion/, matmul/,
retrieval/, topk/              families of kernels; the other modules here have one or two each
runtime/                       from launches to a program on the card
"""
