"""Memory-bound operators at copy speed. Importing this package makes torch.compile use them."""

from . import _compiler, _cpu  # noqa: F401
from ._ops.softmax import log_softmax, logsumexp, softmax
from ._switches import disable, enable

__all__ = ["disable", "enable", "log_softmax", "logsumexp", "softmax"]

_compiler.install()
