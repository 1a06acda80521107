"""The constants that Python and CUDA share. Each is a macro in every kernel."""

WARP = 32
THREADS = 256  # of a block, unless the launch says otherwise
VECTOR_BYTES = 16  # the widest load
SLOT_SHIFT = 44  # a word that refers to a slot has its number above this bit, and a byte offset below
SUPPRESSING_THREADS = WARP * WARP  # a warp for each of a warp's boxes

DIGIT_BITS = 11  # of a key, that one pass of a search for a rank settles
SEARCH_WORDS = 3  # that hold such a search
BYTE_BINS, BOUND_BINS = 256, 3  # of a radix sort's pass by a byte, and of its pass by that rank
