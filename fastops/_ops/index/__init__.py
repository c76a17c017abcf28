"""The operators that gather or add by index."""
