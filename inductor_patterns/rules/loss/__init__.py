"""The rules that turn every use of some logits into statistics of their rows."""
