"""Triton kernels. Importing a module of this package imports Triton, so it happens on first use."""
