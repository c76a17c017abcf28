"""Puts the rules into torch.compile: the hook, the passes, their cache key and the switches."""
