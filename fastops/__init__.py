"""Memory-bound operators at copy speed. Importing this package makes torch.compile use them."""

from . import _compiler, _cpu  # noqa: F401
from ._checks import compare, explain
from ._ops.bias import bias_add, bias_grad
from ._ops.cross_entropy import cross_entropy, token_log_probs
from ._ops.gather_scatter import gather_scatter
from ._ops.index import embedding_backward, index_select, index_select_backward
from ._ops.linear_cross_entropy import linear_cross_entropy
from ._ops.norm import normalize, p_norm
from ._ops.softmax import log_softmax, logsumexp, softmax
from ._switches import disable, enable

__version__ = "0.1.0"

__all__ = [
    "bias_add",
    "bias_grad",
    "compare",
    "cross_entropy",
    "disable",
    "embedding_backward",
    "enable",
    "explain",
    "gather_scatter",
    "index_select",
    "index_select_backward",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "normalize",
    "p_norm",
    "softmax",
    "token_log_probs",
]

_compiler.install()
