"""Losses that read more of their logits than a cross entropy does, as people spell them."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical

import fastops
from fastops._tools.profiling import kernels_run
from inductor_patterns.core import reasons

from ..conftest import needs_gpu
from . import graphs

B, T, H, V = 3, 5, 8, 19

check = partial(graphs.check, truth=torch.float64)


def operands(device, dtype=torch.float32):
    """Of a student and a wider teacher, and then the tokens."""
    shapes = (B, T, H), (V, H), (B, T, H + 2), (V, H + 2)
    x, w, *teacher = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    return x.requires_grad_(), w.requires_grad_(), *teacher, torch.randint(V, (B, T), device=device)


def pick(values, t):
    return values.gather(-1, t[..., None])[..., 0]


def mean_of_some(values, t):
    return (values * (t > 3)).sum() / (t > 3).sum()


def loss(z, t, **options):
    return F.cross_entropy(z.flatten(0, 1), t.masked_fill(t < 4, -100).flatten(), **options)


def entropy(z):
    return z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)


def _with_metrics(z, q, t):
    with torch.no_grad():
        metrics = (z.argmax(-1) == t).float().mean(), entropy(z).mean(), z.softmax(-1).max(-1)[1]
    is_right = (pick(z, t) == z.amax(-1)).float()
    return loss(z, t), *metrics, is_right, z.detach().amax(-1), z.detach().mean(-1)


def _label_smoother(z, q, t):
    surprise = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    labels = t.masked_fill(t < 4, -100)[..., 1:, None]
    padding = labels.eq(-100)
    picked = surprise.gather(-1, labels.clamp(min=0)).masked_fill_(padding, 0)
    spread = surprise.sum(-1, keepdim=True, dtype=torch.float32).masked_fill_(padding, 0)
    count = padding.numel() - padding.long().sum()
    return 0.9 * picked.sum() / count + 0.1 * spread.sum() / (count * V)


def _dpo(z, q, t):
    rewards = (pick(z[:, :-1].log_softmax(-1), t[:, 1:]) * (t[:, 1:] > 3)).sum(-1)
    return -F.logsigmoid(0.1 * (rewards[1:] - rewards[:-1])).mean()


def _grpo(z, q, t):
    z = z / 0.7
    ratio = (pick(z.log_softmax(-1), t) + 3).exp()
    return mean_of_some(-torch.minimum(ratio, ratio.clamp(0.8, 1.2)) - 0.01 * entropy(z), t)


def _mixture(combine, beta=0.5):
    def divergence(z, q, t):
        s, q = z.log_softmax(-1), q.log_softmax(-1)
        m = combine(s + math.log(1 - beta), q + math.log(beta))
        of_s, of_q = (F.kl_div(m, side, reduction="none", log_target=True) for side in (s, q))
        return mean_of_some((beta * of_q + (1 - beta) * of_s).sum(-1), t)

    return divergence


def _mixture_of_probabilities(z, q, t):
    p, q = z.softmax(-1), q.softmax(-1)
    m = (0.5 * (p + q)).log()
    return F.kl_div(m, p, reduction="batchmean") + F.kl_div(m, q, reduction="batchmean")


def _by_hand(z, q, t, largest=lambda z: z.amax(-1, keepdim=True)):
    exps = (z - largest(z).detach()).exp()
    return -pick((exps / exps.sum(-1, keepdim=True)).log(), t).mean()


def _given(t):
    return (t[..., None] + torch.arange(V, device=t.device)).cos().abs()


# The forward knows their gradients up to a factor, so they take three matmuls.
LINEAR = {
    "metrics": _with_metrics,
    "mask": lambda z, q, t: mean_of_some(F.cross_entropy(z.mT, t, reduction="none"), t),
    "label smoother": _label_smoother,
    "smoothing by mean": lambda z, q, t: -(pick(y := z.log_softmax(-1), t) + y.mean(-1)).sum(),
    "weights and smoothing": lambda z, q, t: loss(
        z, t, weight=_given(t)[0, 0].to(z), label_smoothing=0.1
    ),
    "gather minus logsumexp": lambda z, q, t: (pick(z, t) - z.logsumexp(-1)).mean(),
    "minus logsumexp, gather": lambda z, q, t: pick(z - z.logsumexp(-1, True), t).mean(),
    "arange": lambda z, q, t: (
        z.flatten(0, 1).log_softmax(1)[torch.arange(B * T), t.flatten() - 2].sum()
    ),
    "one-hot": lambda z, q, t: -(F.one_hot(t, V) * z.log_softmax(-1)).sum(-1).mean(),
    "by hand": _by_hand,
    "by hand with max": partial(_by_hand, largest=lambda z: z.max(-1, keepdim=True).values),
    "softmax, gather, log": lambda z, q, t: pick(z.softmax(-1), t).log().sum(),
    "perplexity": lambda z, q, t: loss(z, t).exp(),
    "two targets": lambda z, q, t: loss(z[:, :-1], t[:, 1:]) + 0.3 * loss(z[:, :-2], t[:, 2:]),
    "last token": lambda z, q, t: F.cross_entropy(z[:, -1], t[:, 0]),
    "entropy": lambda z, q, t: entropy(z).mean(),
    "entropy of log-probs": lambda z, q, t: -((y := z.log_softmax(-1)).exp() * y).sum(),
    "Categorical": lambda z, q, t: (
        (d := Categorical(logits=z, validate_args=False)).entropy() + d.log_prob(t)
    ).mean(),
    "probabilities": lambda z, q, t: F.cross_entropy(
        z.flatten(0, 1), _given(t).flatten(0, 1), label_smoothing=0.1
    ),
    "KL to given": lambda z, q, t: F.kl_div(z.log_softmax(-1), _given(t), reduction="batchmean"),
    "KL": lambda z, q, t: (
        loss(z, t)
        + 4 * F.kl_div((z / 2).log_softmax(-1), (q / 2).softmax(-1), reduction="batchmean")
    ),
    "KL with log_target": lambda z, q, t: mean_of_some(
        F.kl_div(z.log_softmax(-1), q.log_softmax(-1), reduction="none", log_target=True).sum(-1), t
    ),
    "reverse KL": lambda z, q, t: F.kl_div(q.log_softmax(-1), z.softmax(-1), reduction="sum"),
    "reverse KL with log_target": lambda z, q, t: F.kl_div(
        q[:, 1:].log_softmax(-1), z[:, 1:].log_softmax(-1), reduction="sum", log_target=True
    ),
    "soft targets": lambda z, q, t: F.cross_entropy(z.flatten(0, 1), q.flatten(0, 1).softmax(1)),
    "caps": lambda z, q, t: F.kl_div(
        (3 * (z / 3).tanh()).log_softmax(-1), (2 * (q / 2).tanh()).softmax(-1), reduction="sum"
    ),
    "negative scale": lambda z, q, t: loss(z * -2, t),
    "JSD by logaddexp": _mixture(torch.logaddexp),
    "JSD by logsumexp": _mixture(lambda *sides: torch.stack(sides).logsumexp(0), 0.3),
    "JSD of probabilities": _mixture_of_probabilities,
}
OTHERS = {
    "z-loss": lambda z, q, t: loss(z, t) + 1e-2 * z.logsumexp(-1).square().mean(),
    "shifted, with a z-loss": lambda z, q, t: (
        loss(z[:, :-1], t[:, 1:]) + z.logsumexp(-1).square().sum()
    ),
    "DPO": _dpo,
    "GRPO": _grpo,
    "focal": lambda z, q, t: ((1 - pick(z.softmax(-1), t)) ** 2 * pick(z.log_softmax(-1), t)).sum(),
    "each row": lambda z, q, t: (pick(z.log_softmax(-1), t), entropy(z)),
}
LOSSES = LINEAR | OTHERS


def on_heads(function):
    def step(x, w, teacher_x, teacher_w, t):
        wide = torch.promote_types(x.dtype, torch.float32)
        return function(F.linear(x, w).to(wide), F.linear(teacher_x, teacher_w).to(wide), t)

    return step


def has_class_wise_op(compiled):
    return any(f"aten.{op}" in compiled.text for op in ("mm(", "amax(", "argmax(", "scatter"))


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_are_never_whole(device, name):
    compiled = check(on_heads(LOSSES[name]), *operands(device))
    assert compiled.kernels == ["_head_stats"] * (1 + (name in OTHERS))
    assert not has_class_wise_op(compiled)


@pytest.mark.parametrize("name", ["metrics", "GRPO", "KL", "JSD by logaddexp", "probabilities"])
def test_logits_that_are_given(device, name):
    x, w, teacher_x, teacher_w, t = operands(device)
    logits = F.linear(x, w).detach().requires_grad_(), F.linear(teacher_x, teacher_w)
    compiled = check(LOSSES[name], *logits, t)
    assert compiled.kernels == ["_logit_stats", "_logit_gradient"]
    assert not has_class_wise_op(compiled)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", ["smoothing by mean", "GRPO", "JSD by logaddexp"])
def test_other_dtypes(device, name, dtype):
    # Nothing is more exact than eager's float64, whose own error must be allowed for.
    compiled = check(on_heads(LOSSES[name]), *operands(device, dtype), eps=2**-48)
    assert set(compiled.kernels) == {"_head_stats"}


@pytest.mark.parametrize("name", ["label smoother", "two targets", "GRPO", "KL"])
def test_sizes_that_vary(device, name):
    compiled = check(on_heads(LOSSES[name]), *operands(device), dynamic=True)
    assert set(compiled.kernels) == {"_head_stats"}
    assert not has_class_wise_op(compiled)
    step = torch.compile(function := on_heads(LOSSES[name]), dynamic=True)
    step(*operands(device))
    longer = [torch.cat([t, t], 1) if t.size(0) == B else t for t in operands(device)]
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(step(*longer), function(*longer))


def test_a_frozen_weight_needs_two_matmuls_under_any_loss_of_one_statistic(device):
    x, w, *rest = operands(device)
    compiled = check(on_heads(_dpo), x, w.detach(), *rest)
    assert compiled.kernels == ["_head_stats"]
    assert "[True, False, False])" in compiled.text


@pytest.mark.codegen
def test_logits_that_are_kept_are_overwritten_by_their_gradient(device):
    fastops.enable(force=True)
    fastops.disable("linear_cross_entropy")
    step, inputs = torch.compile(on_heads(_grpo)), operands(device)
    step(*inputs).backward()
    ran = kernels_run(lambda: step(*inputs).backward())
    assert {"fastops::_logit_stats", "fastops::_logit_gradient_"} <= {*ran}


LAYERS = {
    "bias": lambda x, w: F.linear(x, w, w[:, 0]),
    "bias after a matmul": lambda x, w: x @ w.T + w[:, 0],
    "einsum": lambda x, w: torch.einsum("bth,vh->btv", x, w),
    "a column for each class": lambda x, w: x @ w.T.contiguous(),
    "padded vocabulary": lambda x, w: F.linear(x, torch.cat([w, w]), w[:, :2].flatten())[..., :V],
    "a copy that nothing reads": lambda x, w: ((z := F.linear(x, w)), z.double())[0],
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(device, name):
    x, w, *_, t = operands(device)
    compiled = check(lambda x, w, t: _with_metrics(LAYERS[name](x, w), None, t), x, w, t)
    assert compiled.kernels == ["_head_stats"]
    assert "mm(" not in compiled.text


NEAR_MISSES = {
    "a guard against NaN": lambda z, q, t: loss(torch.where(z.isnan(), 0, z), t),
    "a clamp": lambda z, q, t: (z.log_softmax(-1).clamp(min=-3) * z.softmax(-1)).sum(),
    "a threshold": lambda z, q, t: torch.where((p := z.softmax(-1)) > 0.1, p.log(), 0).sum(),
    "an epsilon": lambda z, q, t: ((p := z.softmax(-1)) * (p + 1e-3).log()).sum(),
    "squares": lambda z, q, t: loss(z, t) + (z * z).mean(),
    "two caps": lambda z, q, t: loss(z.tanh(), t) + loss((z / 2).tanh(), t),
    "three temperatures": lambda z, q, t: loss(z, t) + entropy(z / 2).sum() + entropy(z / 3).sum(),
    "a temperature for each row": lambda z, q, t: loss(z / (1 + t[..., None]), t),
    "its own argmax as target": lambda z, q, t: loss(z, z.argmax(-1)),
    "the least likely class": lambda z, q, t: (loss(z, t), (-z).argmax(-1)),
    "a mixture with other weights": lambda z, q, t: (
        torch.logaddexp(z.log_softmax(-1), q.log_softmax(-1)) * z.softmax(-1)
    ).sum(),
    "a scale that trains": lambda z, q, t: loss(z * z[0, 0, 0].cos(), t),
    "both ways": lambda z, q, t: sum(
        F.cross_entropy(y, t.flatten() % 15)
        for y in (z.flatten(0, 1)[:, :15], z.flatten(0, 1)[:, :15].T)
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_right(name):
    assert "_head_stats" not in check(on_heads(NEAR_MISSES[name]), *operands("cpu")).kernels


def test_a_head_that_the_rule_cannot_follow_is_reported():
    x, w = torch.randn(9, H, requires_grad=True), torch.randn(600, H)
    matches = fastops.explain(lambda x: (x @ w.T).log_softmax(-1).topk(3).values.sum(), x)
    assert reasons.UNKNOWN_LOSS.why in [match.reason for match in matches]


def test_a_teacher_whose_rows_do_not_line_up_gives_weights():
    def shifted(z, q, t):
        return (z[:, 1:].log_softmax(-1) * q[:, :-1].softmax(-1)).sum()

    assert "weighted_log_probs" in check(on_heads(shifted), *operands("cpu")).text


@needs_gpu
@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("fuses_layer", [False, True])
@pytest.mark.parametrize("layer", ["bias", "a column for each class", "padded vocabulary"])
def test_matmuls_of_odd_sizes(layer, fuses_layer, pads):
    """Inductor may pad them. Where the logits are kept, we pad them ourselves."""
    x, w, *_, t = operands("cuda", torch.bfloat16)
    fastops.enable(force=True)
    fastops.disable(*["softmax"] + ["linear_cross_entropy"] * (not fuses_layer))
    with torch._inductor.config.patch(force_shape_pad=pads, shape_padding=pads):
        compiled = check(
            lambda x, w, t: _grpo(LAYERS[layer](x, w).float(), None, t), x, w, t, force=False
        )
    kernels = ["_head_stats"] * 2 if fuses_layer else ["_logit_stats", "_logit_gradient"]
    assert compiled.kernels[:2] == kernels
    assert fuses_layer or "aten.constant_pad_nd" in compiled.text
