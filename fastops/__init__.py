"""Fast memory-bound operators for PyTorch. Importing this package makes torch.compile use them."""

from . import _cpu  # noqa: F401
from ._compile import hook as _hook
from ._compile.switches import disable, enable
from ._eager import mode as _mode
from ._eager.mode import eager
from ._lazy.fuse import fuse_head
from ._ops.bias import bias_add, bias_grad
from ._ops.index.gather_scatter import gather_scatter
from ._ops.index.scatter import scatter, scatter_max, scatter_min
from ._ops.index.scatter_softmax import scatter_softmax
from ._ops.index.select import embedding_backward, index_select, index_select_backward
from ._ops.loss.cross_entropy import cross_entropy, token_log_probs
from ._ops.loss.linear_cross_entropy import linear_cross_entropy
from ._ops.loss.linear_stats import linear_divergence, linear_token_stats
from ._ops.norm import normalize, p_norm
from ._ops.softmax import log_softmax, logsumexp, softmax
from ._tools.compare import compare
from ._tools.explain import explain

__version__ = "0.1.0"

__all__ = [
    "bias_add",
    "bias_grad",
    "compare",
    "cross_entropy",
    "disable",
    "eager",
    "embedding_backward",
    "enable",
    "explain",
    "fuse_head",
    "gather_scatter",
    "index_select",
    "index_select_backward",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_stats",
    "log_softmax",
    "logsumexp",
    "normalize",
    "p_norm",
    "scatter",
    "scatter_max",
    "scatter_min",
    "scatter_softmax",
    "softmax",
    "token_log_probs",
]

_hook.install()
_mode.follow_environment()
