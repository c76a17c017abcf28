"""Reads and edits the joint graph, whose nodes carry fake tensors."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from . import compat, reasons
from .reasons import Invalid

aten = torch.ops.aten
fastops = torch.ops.fastops

CAST = torch.ops.prims.convert_element_type.default
HALF_DTYPES = (torch.float16, torch.bfloat16)
# The second is the size that torch's own heuristics assume.
_IMPLAUSIBLE_SIZE, _UNKNOWN_SIZE = 2**40, 8192

# In the `meta` of a node that a rule, and not the user, has marked to be recomputed.
RECOMPUTES = "fastops_recomputes"
_INFERRED_TAG = "fastops_partitioner_tag"

# `call(op, *args)` adds a node to the graph, and returns it.
Call = Callable[..., Node]


def value(node: Node) -> Tensor:
    return node.meta["val"]


def source(node: Node) -> Node:
    return node.all_input_nodes[0]


def arguments(node: Node) -> dict[str, Any]:
    """Of an ATen op, by name, with the defaults that the graph leaves out."""
    defaults = compat.default_arguments(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def before(node: Any, *targets: Any) -> Any:
    """The first node on the way back that calls none of `targets`."""
    while isinstance(node, Node) and node.target in targets:
        node = node.args[0]
    return node


def is_aten_pointwise(op: Any) -> bool:
    is_aten = isinstance(op, compat.OpOverload) and op.namespace == "aten"
    return is_aten and torch.Tag.pointwise in op.tags


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source(node))
    is_op = isinstance(node.target, compat.OpOverload)
    return node.target is aten._unsafe_view.default or (is_op and node.target.is_view)  # type: ignore[union-attr]


def base(node: Node) -> Node:
    """The node that owns the memory of `node`."""
    return base(source(node)) if is_view(node) else node


def is_kernel(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "fastops"


def descendants(roots: Iterable[Node], through: Callable[[Node], bool] = bool) -> set[Node]:
    """With the roots themselves, and otherwise only by way of the nodes that `through` accepts."""
    found = set(todo := list(roots))
    while todo:
        todo += (more := set(filter(through, todo.pop().users.keys() - found)))
        found |= more
    return found


def results(graph: Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def is_tangent(node: Node) -> bool:
    """Whether it is the gradient of an output, which the partitioner too knows by its name."""
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_backward(node: Node) -> bool:
    tag = node.meta.get("partitioner_tag") or node.meta.get(_INFERRED_TAG)
    return tag in ("is_backward", "must_be_in_backward")


def infer_passes(graph: Graph) -> None:
    """Torch leaves no tag on the nodes by which it makes tensors of numbers that vary."""
    for node in graph.nodes:
        lacks_tag = node.op == "call_function" and "partitioner_tag" not in node.meta
        if lacks_tag and any(is_backward(n) or is_tangent(n) for n in node.all_input_nodes):
            node.meta[_INFERRED_TAG] = "is_backward"


def move_to_forward(graph: Graph) -> None:
    """For a rewrite after which the forward reads what only the backward did."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not is_backward(node):
            for operand in filter(is_backward, node.all_input_nodes):
                operand.meta["partitioner_tag"] = "is_forward"


def must_round(tensor: object) -> bool:
    """Whether the user has asked Inductor to round this result to 16 bits, as eager mode does."""
    return (
        compat.inductor_config.emulate_precision_casts
        and isinstance(tensor, Tensor)
        and tensor.dtype in HALF_DTYPES
    )


def are_equal(sizes: Iterable[int | torch.SymInt], others: Iterable[int | torch.SymInt]) -> bool:
    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def has_shape(node: Node, shape: Iterable[int | torch.SymInt]) -> bool:
    return are_equal(value(node).shape, shape)


def axes(dims: Any, node: Any) -> list[int]:
    """Sorted, and counted from the front. To a reduction, no dims means all of them."""
    rank, dims = value(node).dim(), [dims] if isinstance(dims, int) else dims
    return sorted({dim % rank for dim in dims}) if dims and rank else list(range(rank))


def lines_up(per_row: Any, x: Node, dims: list[int]) -> bool:
    """Whether `per_row` broadcasts one value over each row of `x`."""
    if not isinstance(per_row, Node) or not isinstance(per_row.meta.get("val"), Tensor):
        return False
    kept = [1 if d in dims else size for d, size in enumerate(value(x).shape)]
    is_scalar = value(per_row).dim() == 0 and len(dims) == len(kept)
    return value(per_row).device == value(x).device and (is_scalar or has_shape(per_row, kept))


def has_kernel(node: Any) -> bool:
    """Whether `node` is a tensor that our kernels compute in, with an axis to work along."""
    tensor = node.meta.get("val") if isinstance(node, Node) else None
    return (
        isinstance(tensor, Tensor)
        and tensor.device.type in ("cpu", "cuda")
        and tensor.dtype in (torch.float32, torch.float64, *HALF_DTYPES)
        and tensor.dim() > 0
    )


def is_zero(node: Any) -> bool:
    if not isinstance(node, Node):
        return False
    if node.target is aten.full.default:
        return node.args[:2] == ([], 0)
    return node.target is aten.scalar_tensor.default and node.args[:1] == (0,)


def are_alike(a: Node, b: Any) -> bool:
    """In shape, dtype and device."""
    is_same = has_kernel(b) and (value(a).dtype, value(a).device) == (
        value(b).dtype,
        value(b).device,
    )
    return is_same and has_shape(a, value(b).shape)


def before_widening(node: Node) -> Node:
    """The 16-bit tensor of which `node` is the float32 copy, or else `node`."""
    widens = node.target is CAST and value(node).dtype == torch.float32
    return source(node) if widens and value(source(node)).dtype in HALF_DTYPES else node


def after_narrowing(node: Node) -> Node:
    """The 16-bit copy of the float32 `node`, if that is its only use, or else `node`."""
    while len(node.users) == 1:
        (user,) = node.users
        if user.target is not CAST or value(user).dtype not in HALF_DTYPES:
            break
        # On CUDA a second cast, to the same dtype, may follow the first.
        if value(node).dtype not in (torch.float32, value(user).dtype):
            break
        node = user
    return node


def without_casts(x: Node, result: Node) -> tuple[Node, Node]:
    """An op's operand and result, past the casts from and to 16 bits that a kernel absorbs."""
    x, narrow = before_widening(x), after_narrowing(result)
    return x, narrow if value(narrow).dtype == value(x).dtype else result


def check_sealed(matched: Iterable[Node], result: Node, also_replaced: Iterable[Node] = ()) -> None:
    """Raises unless replacing `result` makes all the other matched nodes dead."""
    inside = {*matched, result, *also_replaced}
    for node in inside - {result, *also_replaced}:
        if not inside.issuperset(node.users):
            raise Invalid(reasons.PART_NEEDED)


def erase_if_dead(node: Node) -> None:
    if not node.users and not compat.is_erased(node) and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in inputs:
            erase_if_dead(operand)


def hint(size: int | torch.SymInt) -> int | None:
    """The size in the call being compiled; None if data decide it. Adds no guard."""
    found = size if isinstance(size, int) else getattr(size.node, "hint", None)
    # The ragged size of a nested tensor has no hint, or one that is no number.
    return found if isinstance(found, int) else None


def likely_size(size: int | torch.SymInt) -> int:
    """The hint. Where data decide, the most that it can be, if that is known."""
    if (found := hint(size)) is not None:
        return found
    is_ragged = size.node.is_nested_int()  # type: ignore[union-attr]
    bound = math.inf if is_ragged else compat.upper_bound(size)
    return int(bound) if bound < _IMPLAUSIBLE_SIZE else _UNKNOWN_SIZE


def likely_bytes(tensors: Any) -> int:
    """Of a tensor, or of the largest in a tuple."""
    if isinstance(tensors, tuple | list):
        return max(map(likely_bytes, tensors), default=0)
    if not isinstance(tensors, Tensor):
        return 0
    return math.prod(map(likely_size, tensors.shape)) * tensors.itemsize


def hinted_shape(tensor: Tensor) -> list[int] | None:
    """None if data decide any of the sizes."""
    sizes = [size for size in map(hint, tensor.shape) if size is not None]
    return sizes if len(sizes) == tensor.dim() else None


def is_contiguous(node: Node) -> bool:
    """Judged by the hints, from the last axis to the first that data decide."""
    expected = 1
    for size, stride in zip(value(node).shape[::-1], value(node).stride()[::-1], strict=True):
        size_hint = hint(size)
        if size_hint is None:
            return True
        if size_hint > 1 and hint(stride) != expected:
            return False
        expected *= max(size_hint, 1)
    return True


def size(node: Node, axis: int, call: Call) -> int | Node:
    """An argument for `call` that holds a size, dynamic or not."""
    known = value(node).size(axis)
    if isinstance(known, int):
        return known
    if node.target is aten.full.default:  # which need not stay alive for its size
        sizes: Any = node.args[0]
        return sizes[axis]
    return call(aten.sym_size.int, node, axis)


def count(node: Node, axes: Iterable[int], call: Call) -> int | Node:
    """The product of those sizes. A -1 in a reshape would not do where another size may be 0."""
    return product([size(node, axis, call) for axis in axes], call)


def product(factors: Iterable[int | Node], call: Call) -> int | Node:
    result: int | Node = 1
    for factor in factors:
        if isinstance(result, int) and isinstance(factor, int):
            result *= factor
        else:
            result = call(operator.mul, result, factor)
    return result


def merged(node: Node, first: int, last: int, call: Call) -> Node:
    """With the axes from `first` to before `last` made one."""
    if last == first + 1:
        return node
    spans = [[axis] for axis in range(value(node).dim())]
    spans[first:last] = [list(range(first, last))]
    return call(aten.reshape.default, node, [count(node, span, call) for span in spans])


def cast(node: Node, dtype: torch.dtype, call: Call) -> Node:
    return node if value(node).dtype == dtype else call(CAST, node, dtype)


def reduce(call: Call, kernel: Any, x: Node, dim: int, like: Node, *options: Any) -> Node:
    """Calls a kernel that reduces `dim` to size 1, for a result in the rank and dtype of `like`."""
    kept = call(kernel, x, dim, value(like).dtype, *options)
    return kept if value(like).dim() == value(x).dim() else call(aten.squeeze.dims, kept, [dim])


def _detached(operand: Any) -> Any:
    return operand.detach() if isinstance(operand, Tensor) else operand


def inline(call: Call, function: Callable[..., Tensor], *args: Any) -> Node:
    """Adds the nodes of `function(*args)`, which is plain torch code, once decomposed."""
    inputs = [arg for arg in args if isinstance(arg, Node)]

    def of_inputs(*values: Tensor) -> Tensor:
        rest = iter(values)
        return function(*(next(rest) if isinstance(arg, Node) else arg for arg in args))

    with compat.detect_fake_mode(fakes := [_detached(value(node)) for node in inputs]):  # type: ignore[union-attr]
        graph = compat.fwd_only(of_inputs, fakes).graph
    added = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            operands, keywords = torch.fx.map_arg((node.args, node.kwargs), added.__getitem__)
            added[node] = call(node.target, *operands, **keywords)
    return added[source(graph.output_node())]


def _steps(node: Node) -> list[int | None]:
    pairs = zip(value(node).shape, value(node).stride(), strict=True)
    return [hint(stride) for size, stride in pairs if hint(size) != 1]


def insert_before(
    place: Node, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Node:
    """The new node has the tags of `place`: its source, its pass, and any checkpointing."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, args, kwargs)
    of_value = ["example_value", "val", "tensor_meta", "eager_input_vals", "unbacked_bindings"]
    of_value += ["recompute", RECOMPUTES] * (RECOMPUTES in place.meta)
    node.meta = {key: item for key, item in place.meta.items() if key not in of_value}
    return node


def caller_before(place: Node) -> Call:
    def call(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Node:
        fake_args = torch.fx.map_arg(args, value)
        with compat.detect_fake_mode((fake_args, place.meta.get("val"))):  # type: ignore[union-attr]
            result = op(*fake_args, **kwargs)
        node = insert_before(place, op, args, kwargs)
        node.meta["val"] = result
        return node

    return call


def in_layout_of(old: Node, new: Node) -> Node:
    """Later views, and the caller, may count on the strides."""
    if not (is_contiguous(old) and is_contiguous(new)) and _steps(old) != _steps(new):
        call = caller_before(old)
        strides = [hint(stride) or 0 for stride in value(old).stride()]
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        back = [order.index(d) for d in range(len(order))]
        permute, clone = aten.permute.default, aten.clone.default
        dense = call(clone, call(permute, new, order), memory_format=torch.contiguous_format)
        new = call(permute, dense, back)
    return new


def replace(old: Node, build: Callable[[Call], Node]) -> Node:
    """Replaces `old` by `build(call)`, where `call(op, *args)` adds a node."""
    new = in_layout_of(old, build(caller_before(old)))
    old.replace_all_uses_with(new)
    erase_if_dead(old)
    return new
