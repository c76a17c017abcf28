"""The patterns follow torch's decompositions. These fail if a new torch changes one."""

import pytest
import torch

import fastops
from inductor_patterns import manager
from inductor_patterns.rules import RULE_NAMES

from ..rules.graphs import check

pytestmark = pytest.mark.codegen

# The matches that must fire in a rule's example, unless that is one of the rule's own name.
MATCHES = {
    "log_of_softmax": ["log_of_softmax_backward", "log_of_softmax"],
    "embedding_bag": ["embedding_bag_backward", "embedding_bag"],
    "gather_scatter": ["gather_scatter", "gather_scatter"],
    **{
        rule: [rule, f"{rule}_backward"]
        for rule in ("log_softmax", "softmax", "logsumexp", "p_norm")
    },
}


@pytest.mark.parametrize("rule", RULE_NAMES)
def test_its_example_matches_and_gives_eagers_results(rule, device):
    example = manager.load(rule).example
    fastops.disable()
    fastops.enable(rule, force=True)
    x = torch.randn(20, 20, device=device, requires_grad=True)
    index = torch.randint(20, (20,), device=device)
    report = fastops.explain(example, x, index)
    assert [d.match for d in report if d.fired and d.rule == rule] == MATCHES.get(rule, [rule])
    assert all(decision.file for decision in report)
    check(example, x, index, force=False)
