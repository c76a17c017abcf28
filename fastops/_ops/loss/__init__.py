"""Cross entropy, on logits or fused with the linear layer that makes them."""
