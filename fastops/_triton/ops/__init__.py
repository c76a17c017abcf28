"""The kernels of each family. Kernel `_name` of a family is `name` in that family's module."""
