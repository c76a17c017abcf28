"""`fuse_head`: a model's last layer returns logits that are made only if something needs them."""
