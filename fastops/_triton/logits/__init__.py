"""The kernels under a head: the statistics of long rows of logits, and the matmuls around them."""
