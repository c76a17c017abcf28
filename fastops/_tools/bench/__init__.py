"""`python -m fastops bench`: each case under eager, torch.compile and fastops, side by side."""
