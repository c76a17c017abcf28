"""Every private name of torch that this package uses.

It is imported at the first compile. If a name has moved, that compile runs without the rules.
"""

# ruff: noqa: F401
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._functorch import config as autograd_config
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.ir import ExternKernel
from torch._inductor.lowering import fallback_handler, fallbacks, register_lowering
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
    stable_topological_sort,
)
from torch._inductor.utils import needs_fallback_due_to_atomic_add_limitations as lacks_atomic_add
from torch._inductor.utils import parallel_num_threads, use_scatter_fallback
from torch._inductor.virtualized import V as virtualized
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint
from torch.utils._sympy.functions import FloorDiv

is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]

# As the graph before autograd names them.
FUNCTION_MODULES = (
    "torch",
    "torch._C._nn",
    "torch._C._special",
    "torch.nn.functional",
    "_operator",
)
GRAD_MODE_SWITCHES = {"_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"}


def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def default_arguments(op: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def upper_bound(size: int | torch.SymInt) -> float:
    bound = size if isinstance(size, int) else size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if isinstance(bound, int) or bound.is_Integer else math.inf


def may_guard(inputs: Sequence[Any]) -> bool:
    """Not if the user forbids recompiles, or gave `mark_dynamic` a range that it would narrow."""
    size = next((value for value in inputs if isinstance(value, torch.SymInt)), None)
    fakes = () if size is None else size.node.shape_env.tracked_fakes or ()
    contexts = (fake.symbolic_context for fake in fakes)
    limits = (limit for c in contexts for limit in getattr(c, "constraint_sizes", None) or ())
    has_range = any(isinstance(limit, StrictMinMaxConstraint) for limit in limits)
    return size is not None and not has_range and not dynamo_config.error_on_recompile


def ranks_partition_together() -> bool:
    return autograd_config._sync_decision_cross_ranks


def partitioning_alone() -> Any:
    return autograd_config.patch(_sync_decision_cross_ranks=False)


def copy_signature(graph: torch.fx.Graph, to: torch.fx.Graph) -> None:
    to.set_codegen(graph._codegen)


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased
