"""Our ops among views, casts, edits in place and further users, with and without the rules."""

import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import fastops

from ..rules.graphs import compile_and_run, evaluate

SIZE = 12


def _index(x):
    return torch.arange(SIZE, device=x.device).square() % 7


def _edit(x, dim):
    x.select(dim, 0).mul_(2)
    return x


def _messages(x, dim):
    return torch.zeros_like(x).index_add(dim, _index(x), x.index_select(dim, _index(x).flip(0)))


# Each makes a square matrix of one, along an axis.
MATCHES = {
    "softmax": lambda x, dim: x.softmax(dim),
    "log_softmax": lambda x, dim: x.log_softmax(dim),
    "log_of_softmax": lambda x, dim: x.softmax(dim).log(),
    "logsumexp": lambda x, dim: x - x.logsumexp(dim, keepdim=True),
    "norm": lambda x, dim: x.sin() * x.norm(dim=dim, keepdim=True),
    "norm_by_hand": lambda x, dim: x / (x + 3).pow(2).sum(dim, keepdim=True).sqrt(),
    "normalize": lambda x, dim: F.normalize(x + 3, dim=dim),
    "bias": lambda x, dim: x + x.sum(0) / SIZE,
    "index_select": lambda x, dim: x.index_select(dim, _index(x)),
    "messages": _messages,
    "loss": lambda x, dim: x + F.cross_entropy(x, _index(x), ignore_index=dim),
    "head": lambda x, dim: x + F.cross_entropy(F.linear(x, x.cos()), _index(x), reduction="sum"),
    "gather": lambda x, dim: x + x.log_softmax(dim).gather(dim, _index(x).unsqueeze(dim)),
}
OTHERS = {
    "transpose": lambda x, dim: x.t(),
    "view": lambda x, dim: x.reshape(SIZE, 3, -1).flatten(1),
    "expand": lambda x, dim: x.narrow(dim, 1, 1).expand_as(x).clone() + x.sin(),
    "widen": lambda x, dim: x.double(),
    "narrow": lambda x, dim: x.float(),
    "scale": lambda x, dim: x / 1.5,
    "edit": _edit,
}
STEPS = MATCHES | OTHERS


def _steps(names):
    # The source is counted back from the latest value, so that a value may have several users.
    return st.tuples(st.sampled_from(list(names)), st.integers(0, 2), st.integers(0, 1))


_PROGRAMS = st.lists(
    st.tuples(_steps(OTHERS), _steps(MATCHES), _steps(STEPS)), min_size=3, max_size=3
)


def _function(program):
    def run(x):
        values = [x.clone()]
        for name, back, dim in (step for steps in program for step in steps):
            values.append(STEPS[name](values[max(len(values) - 1 - back, 0)], dim))
        return tuple(value * 1 for value in values[1::2] + values[-1:])

    return run


@settings(max_examples=8, phases=[Phase.generate])
@given(program=_PROGRAMS, trains=st.booleans())
def test_the_rules_change_no_result(device, program, trains):
    torch.manual_seed(0)
    # An edit may spoil what a backward needs, and then eager raises where compiled code need not.
    edits = any(name == "edit" for steps in program for name, *_ in steps)
    x = torch.randn(SIZE, SIZE, device=device, requires_grad=trains and not edits)
    function = _function(program)
    ours = compile_and_run(function, x)
    fastops.disable()
    stock = compile_and_run(function, x, force=False)
    assert not stock.kernels
    for actual, expected, eager in zip(
        ours.results, stock.results, evaluate(function, x), strict=True
    ):
        assert actual.dtype == expected.dtype
        assert (actual - eager).norm() <= max(4 * (expected - eager).norm(), 1e-5 * eager.norm())
    assert ours.kernels
