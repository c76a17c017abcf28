"""The patterns follow torch's decompositions. These fail if a new torch changes one."""

import pytest
import torch
import torch.nn.functional as F

import fastops
from inductor_patterns import RULES

# Each rule's plainest program, of a matrix and an index, and the matches that must fire in it.
PROGRAMS = {
    "log_of_softmax": (
        lambda x, i: x.softmax(1).log(),
        ["log_of_softmax_backward", "log_of_softmax"],
    ),
    "linear_cross_entropy": (
        lambda x, i: F.cross_entropy(F.linear(x, x.cos()), i),
        ["linear_cross_entropy"],
    ),
    "cross_entropy": (lambda x, i: F.cross_entropy(x, i), ["cross_entropy"]),
    "gather_scatter": (
        lambda x, i: torch.zeros_like(x).index_add(0, i, x[i.flip(0)]),
        ["gather_scatter", "gather_scatter"],
    ),
    "index_add": (lambda x, i: x.index_select(0, i), ["index_add"]),
    "log_softmax": (lambda x, i: x.log_softmax(1), ["log_softmax", "log_softmax_backward"]),
    "softmax": (lambda x, i: x.softmax(1), ["softmax", "softmax_backward"]),
    "logsumexp": (lambda x, i: x.logsumexp(1), ["logsumexp", "logsumexp_backward"]),
    "normalize": (lambda x, i: F.normalize(x.detach()), ["normalize"]),
    "p_norm": (lambda x, i: x.norm(dim=1), ["p_norm", "p_norm_backward"]),
    "bias_grad": (lambda x, i: x.sum(0), ["bias_grad"]),
}


@pytest.mark.parametrize("rule", RULES)
def test_it_still_matches(rule, device):
    program, matches = PROGRAMS[rule]
    fastops.disable()
    fastops.enable(rule, force=True)
    x = torch.randn(20, 20, device=device, requires_grad=True)
    report = fastops.explain(program, x, torch.randint(20, (20,), device=device))
    assert [d.match for d in report if d.fired and d.rule == rule] == matches
    assert all(decision.file for decision in report)
