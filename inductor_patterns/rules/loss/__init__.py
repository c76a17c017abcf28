"""The rules that fuse a cross entropy. They change the backward, so they start before autograd."""
