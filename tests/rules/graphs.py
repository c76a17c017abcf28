"""Compiles a function with Inductor, and keeps the graphs that the rules left."""

import operator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.fx import Node

import fastops
from fastops._tools.profiling import kernels_run


@dataclass
class Compiled:
    graphs: list[list[str]] = field(default_factory=list)
    results: list[torch.Tensor] = field(default_factory=list)  # outputs, then gradients

    @property
    def text(self):
        return "\n--\n".join("\n".join(lines) for lines in self.graphs)

    @property
    def kernels(self):
        calls = (line.partition("(")[0] for lines in self.graphs for line in lines)
        return [call.removeprefix("fastops.") for call in calls if call.startswith("fastops.")]


def _describe(node):
    """One call, with each tensor's dtype in place of a name that varies with torch's version."""

    def show(arg):
        if isinstance(arg, list):
            return f"[{', '.join(map(show, arg))}]"
        return str(getattr(arg.meta["val"], "dtype", "int") if isinstance(arg, Node) else arg)

    arguments = ", ".join(map(show, node.args)).replace("torch.", "")
    return f"{str(node.target).removesuffix('.default')}({arguments})"


def evaluate(function, *inputs):
    """The outputs, and the gradients under a fixed, uneven grad_output gradient."""
    leaves = [t.detach().clone().requires_grad_(t.requires_grad) for t in inputs]
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    trained = [t for t in outputs if t.requires_grad]
    if trained:
        grad_output = [torch.arange(t.numel()).view(t.shape).cos().to(t) for t in trained]
        outputs += torch.autograd.grad(trained, [t for t in leaves if t.requires_grad], grad_output)
    return [t.detach() for t in outputs]


def compile_and_run(function, *inputs, force=True, **settings):
    if force:
        fastops.enable(force=True)
    compiled = Compiled()

    def record(graph):
        compiled.graphs.append([_describe(n) for n in graph.nodes if n.op == "call_function"])

    torch.compiler.reset()
    # A pass that is a plain function also keeps the caches out of the way.
    options = {"post_grad_custom_pre_pass": record}
    function = torch.compile(function, fullgraph=True, options=options, **settings)
    compiled.results = evaluate(function, *inputs)
    return compiled


def check(function, *inputs, eps=0, truth=torch.float32, **settings):
    """Compiles `function`, and asserts that it gives eager's outputs and gradients.

    In fewer bits than `truth`, it must be as near as eager is to a run in that dtype, within a
    factor of two. `eps` is that of any dtype inside it that is coarser than its inputs and outputs.
    """
    compiled = compile_and_run(function, *inputs, **settings)
    eager = evaluate(function, *inputs)
    wide = [
        t.to(torch.promote_types(t.dtype, truth)) if t.is_floating_point() else t for t in inputs
    ]
    exact = eager if all(map(operator.is_, wide, inputs)) else evaluate(function, *wide)
    for actual, expected, right in zip(compiled.results, eager, exact, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        floats = [t for t in (actual, *inputs) if t.is_floating_point()]
        coarsest = max(eps, *(torch.finfo(t.dtype).eps for t in floats))
        # A single rounding costs up to half an eps. In wider dtypes, the order of sums counts too.
        rounding = coarsest / 2 if coarsest > 1e-4 else 4 * coarsest
        error, eagers = ((t.double() - right).norm() for t in (actual, expected))
        bound = max(2 * eagers, rounding * right.double().norm())
        assert error <= bound, f"{error:.2e} is over {bound:.2e} on {list(actual.shape)}"
    return compiled


def check_program(program, tolerance=1e-4, **settings):
    """`program(compile)` gives the same tensors whether or not `compile` does anything.

    It leaves the switches and the caches as they are, and returns the kernels that ran.
    """

    def run(compile_):
        torch.manual_seed(0)
        return program(compile_)

    compile_ = partial(torch.compile, **settings)
    expected, actual = run(lambda function: function), run(compile_)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return [kernel.removeprefix("fastops::") for kernel in kernels_run(run, compile_)]


def head_operands(device):
    """Hidden states, a weight and targets, large enough that the CPU's rules fire by default."""
    hidden, weight = (torch.randn(rows, 32, device=device).requires_grad_() for rows in (512, 4000))
    return hidden, weight, torch.randint(4000, (512,), device=device)
