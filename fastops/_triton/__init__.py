"""The Triton kernels. Every module below imports Triton, so the operators import them on first use.

`reduce`, `segment` and `pointwise` are the three drivers. `ops` gives each kernel's arithmetic.
"""
