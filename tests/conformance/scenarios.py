"""Seeded programs around one match: what happens inside the call, and what happens after it."""

import contextlib
import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH = 12, 10


def _double(x):
    x.data.mul_(2)


# Unlike one from `torch.library.custom_op`, this op leaves the version of its argument as it was.
torch.library.define("fastops_tests::double_", "(Tensor(a!) x) -> ()")
torch.library.impl("fastops_tests::double_", "default", _double)
double_ = torch.ops.fastops_tests.double_


def _summed(messages, index):
    return messages.new_zeros(ROWS, WIDTH).index_add(0, index, messages)


def _loss(z, e, **options):
    return F.cross_entropy(z, e.labels, label_smoothing=e.smoothing, **options)


def _logits(x, e):
    return F.linear(x, e.table)


# The stages of each match. One takes the last one's result, and the inputs `e`.
MATCHES = {
    "softmax": [lambda x, e: x / e.number, lambda z, e: z.softmax(1)],
    "log_softmax": [lambda x, e: x * 2, lambda z, e: z.log_softmax(0)],
    "log of softmax": [lambda x, e: x.softmax(1), lambda p, e: p.log()],
    "entropy": [lambda x, e: x.softmax(-1), lambda p, e: (p * p.log()).sum(-1)],
    "logsumexp": [lambda x, e: x.t(), lambda z, e: z.logsumexp(0)],
    "norm": [lambda x, e: x + e.table, lambda y, e: y.norm(dim=1)],
    "norm by hand": [lambda x, e: (x**2).sum(-1), lambda total, e: total**0.5],
    "bias": [lambda x, e: x + e.table[0], lambda y, e: y.sum(0).sin()],
    "lookups": [
        lambda x, e: F.embedding(e.labels, x) * F.embedding(e.index, e.table),
        lambda products, e: products.sum(-1),
    ],
    "messages": [lambda x, e: x[e.index] * e.number, lambda m, e: _summed(m, e.index)],
    "mean of messages": [
        lambda x, e: x / x.new_ones(ROWS).index_add(0, e.index, x.new_ones(ROWS))[:, None],
        lambda x, e: _summed(x.sin(), e.index).sin(),
    ],
    "loss": [lambda x, e: x.view(ROWS, WIDTH), _loss],
    "loss of a few rows": [lambda x, e: x[:3], lambda z, e: F.cross_entropy(z, e.labels[:3])],
    "nll": [lambda x, e: x.log_softmax(1), lambda lp, e: F.nll_loss(lp, e.labels)],
    "log-probs": [
        lambda x, e: (x / e.number).log_softmax(-1),
        lambda lp, e: lp.gather(1, e.labels[:, None]),
    ],
    "head": [_logits, _loss],
    "head of a broadcast": [
        lambda x, e: (x[:3, None] + x[3:7]).tanh().flatten(0, 1),
        _logits,
        _loss,
    ],
    "head with a count": [
        _logits,
        lambda z, e: _loss(z, e, reduction="sum") / (e.labels >= 0).sum(),
    ],
    "capped head": [
        _logits,
        lambda z, e: (z / e.number).tanh() * e.number,
        lambda z, e: _loss(z, e) / e.number,
    ],
}


def _edit_unrecorded(tensor):
    with torch.no_grad():
        tensor.mul_(2)


# Each is done to a tensor between two stages, or after the last.
EVENTS = {
    "edit": lambda t: t.mul_(2),
    "edit a view": lambda t: t[..., :1].zero_() if t.dim() else t.zero_(),
    "edit unrecorded": _edit_unrecorded,
    "edit the data": lambda t: t.data.mul_(2),
    "edit in a custom op": lambda t: double_(t.detach()),
    "detach": lambda t: t.detach_(),
    "hook": lambda t: t.register_hook(lambda grad: grad * 3),
    "hook on an alias": lambda t: t.float().register_hook(lambda grad: grad * 3),
}


@dataclass(frozen=True)
class Scenario:
    match: str
    # Each with the number of stages before it, and what it acts on: the table, x, or a result.
    events: tuple[tuple[str, int, int], ...] = ()
    unrecorded: int | None = None  # a stage that runs under no_grad
    checkpoint_from: int | None = None
    also_returns: int | None = None  # a stage's result
    edit_after: str | None = None  # what the caller edits before the backward
    reads_input: bool = True  # if not, the match starts from a tensor of the graph's own
    trains_table: bool = True
    backwards: int = 1
    numbers: tuple[float, ...] = (2.0,)
    smoothing: float = 0.0
    dynamic: bool | None = None
    memory_budget: float = 1.0

    def function(self):
        stages = MATCHES[self.match]
        split = len(stages) if self.checkpoint_from is None else self.checkpoint_from

        def rest(value, e):
            for stage in stages[split:]:
                value = stage(value, e)
            return value

        def run(x, table, labels, index, number):
            e = SimpleNamespace(
                table=table, labels=labels, index=index, number=number, smoothing=self.smoothing
            )
            values = [table, x if self.reads_input else x.tanh() * 2]
            for done, stage in enumerate(stages[:split], 1):
                with torch.no_grad() if done - 1 == self.unrecorded else contextlib.nullcontext():
                    values.append(stage(values[-1], e))
                for event, _, on in (event for event in self.events if event[1] == done):
                    EVENTS[event](values[on])
            if split < len(stages):
                values.append(checkpoint(lambda v: rest(v, e), values[-1], use_reentrant=False))
            also = [] if self.also_returns is None else [values[1 + self.also_returns]]
            return values[-1], *also

        return run

    def play(self, function, device):
        """The outputs and the gradients of each call."""
        results = []
        for number in self.numbers:
            torch.manual_seed(0)
            leaves = [torch.randn(ROWS, WIDTH, device=device, requires_grad=True) for _ in range(2)]
            x, table = leaves[0] * 1, leaves[1] * 1 if self.trains_table else leaves[1].detach()
            labels, index = torch.randint(WIDTH, (2, ROWS), device=device).unbind()
            labels, index = labels.clone(), index.clone()
            outputs = function(x, table, labels, index, number)
            results += [output.detach().clone() for output in outputs]
            # The product keeps a path to the leaves where the outputs have none.
            total = sum((output * _uneven(output)).sum() for output in outputs) + (x * 0).sum()
            edited = {"x": x, "table": table, "index": index, "first": outputs[0]}
            if self.edit_after:
                edited.get(self.edit_after, outputs[-1]).detach().zero_()
            for later in reversed(range(self.backwards)):
                gradients = torch.autograd.grad(
                    total, leaves, retain_graph=later > 0, materialize_grads=True
                )
                results += [gradient.clone() for gradient in gradients]
            results += [output.detach() for output in outputs]
        return results

    def is_right_in_eager_mode(self):
        """It runs, and no edit slips past autograd into a saved tensor."""
        if sum(event.startswith("hook") for event, *_ in self.events) > 1:
            return False  # with a `detach_` between the two, torch itself crashes
        try:
            results = self.play(self.function(), "cpu")
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
                torch.testing.assert_close(self.play(self.function(), "cpu"), results)
        except (RuntimeError, AssertionError):
            return False
        return True


def _uneven(like):
    return torch.arange(like.numel(), device=like.device).view(like.shape).cos()


def _events(rng, stages):
    """Most come between two stages, where a rule might overlook them."""
    for _ in range(rng.randint(0, 3) if stages else 0):
        at = rng.choice([*range(1, stages), *range(1, stages + 1)])
        yield rng.choice(list(EVENTS)), at, rng.choice([1, *range(at + 2)])


def draw(seed):
    rng = random.Random(seed)
    match = list(MATCHES)[seed % len(MATCHES)]
    stages = len(MATCHES[match])

    def sometimes(chance, *choices):
        return rng.choice(choices) if rng.random() < chance else None

    while True:
        checkpoint_from = sometimes(0.25, *range(stages))
        outside = stages if checkpoint_from is None else checkpoint_from
        scenario = Scenario(
            match,
            events=tuple(_events(rng, outside)),
            unrecorded=sometimes(0.1, *range(stages)),
            checkpoint_from=checkpoint_from,
            also_returns=sometimes(0.25, *range(1, outside + 1)) if outside else None,
            edit_after=sometimes(0.6, "x", "table", "index", "first", "first", "last"),
            reads_input=rng.random() < 0.5,
            trains_table=rng.random() < 0.5,
            backwards=rng.randint(1, 2),
            numbers=(2.0, 3.0, 5.0) if rng.random() < 0.3 else (2.0,),
            smoothing=sometimes(0.3, 0.1) or 0.0,
            dynamic=sometimes(0.25, True),
            memory_budget=sometimes(0.4, 0.5) or 1.0,
        )
        if scenario.is_right_in_eager_mode():
            return scenario
