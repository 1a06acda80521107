"""Sizes of products, as rows, depth and columns, that take each way through the CPU's blocks."""

LARGE_PRODUCTS = {
    "many blocks of rows": (700, 40, 50),
    "many slabs, and a last panel that is not full": (20, 1100, 75),
    "columns in several turns": (140, 9, 1000),
    "a decoder's step": (2, 300, 2000),
    "worth packing in each run": (150, 301, 250),
    "one column": (500, 600, 1),
    "few rows by a matrix beyond the cache": (3, 601, 901),
}
