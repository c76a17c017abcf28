"""Eager mode, in which our kernels take over calls of torch's own ops."""
