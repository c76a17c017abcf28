"""The rules for p-norms and normalize."""
