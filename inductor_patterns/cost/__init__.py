"""Estimates whether a rewrite makes the whole graph faster."""
