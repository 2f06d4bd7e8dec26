"""Codecs turn the rows of an inverted list into bytes, and back. kernels/codecs.cuh in `ivf` reads them on a GPU."""
