"""The Inductor rules of fastops. Internal: switch them with `fastops.enable` and `disable`.

They reach kernels through `torch.ops.fastops`, and import nothing from that package.
"""

from typing import NamedTuple


class Settings(NamedTuple):
    enabled: tuple[str, ...]
    forced: tuple[str, ...]
    has_subclass: bool = False  # an input is of a subclass that torch will not hand to our kernels
    gpu_lacks_kernels: bool = False
    may_guard: bool = False  # on a size, so that a larger batch compiles the graph again
