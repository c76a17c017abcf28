"""Estimates what a rewrite does to the time and the memory of the whole graph."""
