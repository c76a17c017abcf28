"""Every private name of torch that this package uses.

It is imported at the first compile. If a name has moved, that compile runs without the rules.
"""

# ruff: noqa: F401
import torch
from torch._functorch import config as autograd_config
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.lowering import fallbacks
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunction,
    CallFunctionVarArgs,
    CallMethodVarArgs,
    KeywordArg,
    Match,
    PatternExpr,
    PatternMatcherPass,
    fwd_only,
    register_graph_pattern,
)
from torch._inductor.utils import parallel_num_threads
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor

# As the graph before autograd names them.
FUNCTION_MODULES = (
    "torch",
    "torch._C._nn",
    "torch._C._special",
    "torch.nn.functional",
    "_operator",
)
GRAD_MODE_SWITCHES = {"_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"}
MAKE_DUAL = "_make_dual"


def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased
