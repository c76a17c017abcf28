"""The dense driver, which reduces rows along one axis: its kernel, tile sizes and launch plans."""
