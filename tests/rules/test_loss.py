import logging
import operator

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastops
from fastops._tools.profiling import compile_variant, kernels_run
from inductor_patterns.rules.loss import cross_entropy as loss_rule

from .graphs import check, compile_and_run

B, T, H, V = 3, 5, 8, 19
BF16_EPS = torch.finfo(torch.bfloat16).eps


def logits(device, shape=(B, T, V), dtype=torch.float32):
    return (3 * torch.randn(shape, device=device)).to(dtype).requires_grad_()


def labels(device, shape=(B, T), classes=V):
    target = torch.randint(classes, shape, device=device)
    target.view(-1)[1::4] = -100
    return target


def head(device, dtype=torch.float32):
    return logits(device, (B, T, H), dtype), (
        logits(device, (V, H), dtype) / 8
    ).detach().requires_grad_()


def flat_loss(x, target, **options):
    return F.cross_entropy(x.reshape(-1, x.size(-1)), target.reshape(-1), **options)


def losses_in(compiled):
    return [
        kernel
        for kernel in compiled.kernels
        if kernel.endswith(("_stats", "entropy_backward", "_gradient"))
    ]


FUSED_LOSS = ["_cross_entropy_stats", "_cross_entropy_backward"]

SPELLINGS = {
    "function": flat_loss,
    "module": lambda x, t: torch.nn.CrossEntropyLoss(reduction="sum")(x.transpose(1, 2), t),
    "class weights": lambda x, t: flat_loss(
        x, t, weight=torch.arange(1.0, V + 1, device=x.device), reduction="none"
    ),
    "negative smoothing": lambda x, t: flat_loss(x, t, label_smoothing=-0.1),
    "scaled log-probabilities": lambda x, t: F.nll_loss((2 * x.log_softmax(2))[0], t[0]),
    "nll_loss": lambda x, t: F.nll_loss(x.log_softmax(-1).flatten(0, 1), t.flatten()),
    "log of softmax": lambda x, t: F.nll_loss(x.softmax(2).log().permute(0, 2, 1), t),
    "gather": lambda x, t: F.log_softmax(x / 0.7, dim=-1).gather(-1, t.abs()[..., None] % V),
    "take_along_dim": lambda x, t: torch.take_along_dim(
        torch.log_softmax(2 * x, 2), t.abs()[..., None] % V, dim=2
    ),
    "shifted": lambda x, t: flat_loss(x[..., :-1, :].contiguous(), t[:, 1:], reduction="none"),
    "shifted gather": lambda x, t: x.log_softmax(-1)[1:, ::2].gather(2, t[1:, ::2, None] % V),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(device, spelling):
    compiled = check(SPELLINGS[spelling], logits(device), labels(device))
    assert losses_in(compiled) == FUSED_LOSS
    assert "aten.exp(" not in compiled.text
    assert "aten.clone(float32" not in compiled.text.partition("--")[2]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_after_a_linear_layer(device, spelling):
    def loss(x, matrix, bias, target):
        return SPELLINGS[spelling](F.linear(x, matrix, bias), target)

    compiled = check(loss, *head(device), logits(device, (V,)), labels(device))
    assert set(losses_in(compiled)) == {"_head_stats"}
    assert "mm(" not in compiled.text


def test_the_graph_holds_no_float32_copy_of_the_logits():
    x, target = logits("cpu", dtype=torch.bfloat16), labels("cpu")
    compiled = check(lambda x, t: flat_loss(x.float(), t), x, target)
    lines = (line for line in compiled.text.splitlines() if "bfloat16" in line)
    assert_expected_inline(
        "\n".join(lines),
        """\
fastops._cross_entropy_stats(bfloat16, 2, int64, None, -4611686018427387904, 0.0, 1.0)
fastops._cross_entropy_backward(bfloat16, 2, int64, None, -4611686018427387904, 0.0, 1.0, float32, float32, None)""",  # noqa: E501
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images(device, layout):
    x = logits(device, (2, V, 4, 6)).detach().to(memory_format=layout).requires_grad_()
    target = labels(device, (2, 4, 6))
    target[target < 0] = 255
    compiled = check(lambda x, t: F.cross_entropy(x, t, ignore_index=255), x, target)
    assert losses_in(compiled) == FUSED_LOSS


HEADS = {
    "cap": lambda x, w: (torch.tanh(F.linear(x, w) / 2.5) * 2.5).float(),
    "padded vocabulary": lambda x, w: 3 * (F.linear(x, torch.cat([w, w]))[..., :V] / 3).tanh(),
    "scale": lambda x, w: F.linear(x, w) * 0.25,
    "scale in place": lambda x, w: operator.itruediv(F.linear(x, w), 0.7),
    "matmul": lambda x, w: x @ w.T,
}


@pytest.mark.parametrize("name", HEADS)
def test_heads(device, name):
    compiled = check(lambda x, w, t: flat_loss(HEADS[name](x, w), t), *head(device), labels(device))
    assert losses_in(compiled) == ["_head_stats"]


def test_a_frozen_weight_and_inference_get_no_gradient(device):
    x, matrix = head(device)

    def loss(x, matrix, target):
        return flat_loss(F.linear(x, matrix), target)

    assert "[True, False, False])" in check(loss, x, matrix.detach(), labels(device)).text
    text = check(torch.no_grad()(loss), x, matrix, labels(device)).text
    assert "_head_stats" in text
    assert "--" not in text


@pytest.mark.parametrize("returns_logits", [False, True])
def test_autocast(device, returns_logits):
    def loss(x, matrix, target):
        with torch.autocast(device, torch.bfloat16):
            scores = F.linear(x, matrix)
            loss = flat_loss(scores, target, weight=torch.ones(V, device=device))
            return (loss, scores) if returns_logits else loss

    compiled = check(loss, *head(device), labels(device), eps=BF16_EPS)
    assert losses_in(compiled)[0] == ("_cross_entropy_stats" if returns_logits else "_head_stats")
    assert f"{losses_in(compiled)[0]}(bfloat16" in compiled.text


def test_returned_logits_stay_whole_and_differentiable(device, caplog):
    def loss(x, matrix, target):
        scores = F.linear(x, matrix)
        return flat_loss(scores.float(), target), scores

    with caplog.at_level(logging.INFO, "fastops"):
        compiled = check(loss, *head(device), labels(device))
    assert losses_in(compiled) == (["_cross_entropy_stats"] if device == "cuda" else FUSED_LOSS)
    assert "compile the loss alone" in caplog.text


@pytest.mark.parametrize("spelling", ["module", "class weights", "gather", "shifted"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_that_inductor_fuses(device, monkeypatch, spelling, dynamic):
    monkeypatch.setattr(loss_rule, "_is_better_left_to_inductor", lambda plan: True)
    compiled = check(SPELLINGS[spelling], logits(device), labels(device), dynamic=dynamic)
    assert losses_in(compiled) == ["_cross_entropy_stats"]


def test_a_checkpointed_head_makes_its_gradients_once(device):
    def loss(x, matrix, target):
        def inner(x):
            return flat_loss(F.linear(x, matrix), target)

        return checkpoint(inner, x.sin(), use_reentrant=False)

    forward, backward = check(loss, *head(device), labels(device)).text.split("--")
    assert (
        forward.count("_head_stats"),
        forward.count("[False, False, False]"),
    ) == (1, 1)
    assert (
        backward.count("_head_stats"),
        backward.count("[True, True, False]"),
    ) == (1, 1)


@pytest.mark.parametrize("returns_logits", [False, True])
def test_rows_may_vary_without_a_recompile(device, returns_logits):
    class Head(torch.nn.Linear):
        cap = 2.5

        def forward(self, x, target):
            scores = torch.tanh(super().forward(x) / self.cap) * self.cap
            loss = flat_loss(scores[:, :-1].float(), target[:, 1:])
            return (loss, scores) if returns_logits else (loss,)

    fastops.enable(force=True)
    model = Head(H, V, device=device)
    compiled = torch.compile(model, dynamic=True, fullgraph=True)
    for call, shape in enumerate([(3, 5), (4, 7), (2, 11)]):
        x, target = logits(device, (*shape, H)), labels(device, shape)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            ours, theirs = compiled(x, target)[0], model(x, target)[0]
            kernels = kernels_run(compiled, x, target)
        assert ("fastops::_logit_stats" if returns_logits else "fastops::_head_stats") in kernels
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, [x, model.weight]) for y in (ours, theirs))
        )


def _edits_before_the_loss(x, target):
    x = x.clone()
    doubled, view = x * 2, x.view(-1, V)
    x.mul_(3)
    return flat_loss(doubled, target) + F.cross_entropy(view, target.flatten())


def _edits_after_the_loss(x, target):
    x = x.clone()
    return flat_loss(x, target), x.mul_(3)


def _scales_in_place(x, target):
    matrix = torch.eye(V, device=x.device)
    private, shared, unrecorded = x @ matrix, x @ matrix, x @ matrix
    view = shared[0]
    private /= 0.7
    shared /= 0.7
    with torch.no_grad():
        unrecorded /= 0.7
    return *(flat_loss(scores, target) for scores in (private, shared, unrecorded)), view


def _edits_the_data(x, target):
    x = x.sin()
    loss = flat_loss(x, target)
    x.data.zero_()
    return loss


def _edits_a_list(x, target):
    x = x.clone()
    doubled = x * 2
    torch._foreach_mul_([x], 3)
    return flat_loss(doubled, target), x


def _reshapes_in_place(x, target):
    x = x[:1].clone()
    rows = x.view(T, V) * 2
    x.squeeze_(0)
    return F.cross_entropy(rows, target[0]), x


def _detaches_on_the_way(x, target):
    with torch.no_grad():
        scaled = x * 2
    return flat_loss(scaled, target) + x.sum()


@pytest.mark.parametrize(
    "function",
    [
        _edits_before_the_loss,
        _edits_after_the_loss,
        _scales_in_place,
        _edits_the_data,
        _edits_a_list,
        _reshapes_in_place,
        _detaches_on_the_way,
    ],
)
def test_edits_and_grad_mode_are_respected(function):
    assert check(function, logits("cpu"), labels("cpu")).kernels


@pytest.mark.skipif(torch.__version__ < "2.13", reason="stock cannot compile it")
def test_inference_mode_inside_the_graph():
    loss = torch.inference_mode()(lambda x, w, t: flat_loss(F.linear(x, w), t))
    assert "_head_stats" in check(loss, *head("cpu"), labels("cpu")).text


def test_a_temperature_may_vary_without_recompiles():
    def loss(x, matrix, target, temperature):
        return flat_loss(F.linear(x, matrix) / temperature, target)

    fastops.enable(force=True)
    inputs, compiled = (*head("cpu"), labels("cpu")), torch.compile(loss)
    for call, temperature in enumerate([0.5, 0.6, 0.7, 0.8]):
        with torch.compiler.set_stance("fail_on_recompile" if call > 1 else "default"):
            torch.testing.assert_close(compiled(*inputs, temperature), loss(*inputs, temperature))


def test_an_input_of_the_layer_may_be_edited_before_the_loss():
    def loss(x, matrix, target):
        x = x.clone()
        scores = F.linear(x, matrix.detach())
        x.mul_(2)
        return flat_loss(scores, target) + x.sum() + matrix.sum()

    assert losses_in(check(loss, *head("cpu"), labels("cpu"))) == ["_head_stats"]


@pytest.mark.parametrize("fuses_layer", [False, True])
def test_a_batch_without_labels_has_no_gradient(device, fuses_layer):
    def loss(x, matrix, bias, target):
        total = flat_loss(F.linear(x, matrix, bias), target, reduction="sum")
        return total / (target != -100).sum()

    fastops.enable(force=True)
    if not fuses_layer:
        fastops.disable("linear_cross_entropy")
    inputs = *head(device), logits(device, (V,)), torch.full((B, T), -100, device=device)
    compiled = compile_and_run(loss, *inputs, force=False)
    assert (losses_in(compiled)[0] == "_head_stats") == fuses_layer
    assert compiled.results[0].isnan()
    assert not any(gradient.any() for gradient in compiled.results[1:])


@torch._inductor.config.patch(emulate_precision_casts=True)
def test_a_rounding_that_is_asked_for_is_kept(device):
    x = logits(device, dtype=torch.bfloat16).detach()
    compiled = compile_and_run(lambda x, t: flat_loss((x / 0.3).float(), t), x, t := labels(device))
    assert "_cross_entropy_stats" in compiled.kernels
    torch.testing.assert_close(compiled.results[0], flat_loss((x / 0.3).float(), t))


def _tangent(x, target):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(flat_loss(forward_ad.make_dual(x, x.cos()), target)).tangent


NEAR_MISSES = {
    "forward-mode AD": lambda x, t: _tangent(x.detach(), t),
    "probabilities as targets": lambda x, t: F.cross_entropy(x, x.detach().cos().softmax(1)),
    "another axis": lambda x, t: F.nll_loss(x.log_softmax(1).flatten(0, 1), t.flatten()),
    "some of the log-probabilities": lambda x, t: x.log_softmax(2)[..., 1:].gather(
        2, t[..., None] % 4
    ),
    "two classes a row": lambda x, t: x.log_softmax(2).gather(2, torch.stack([t, t], 2) % V),
    "fewer rows": lambda x, t: x.log_softmax(2).gather(2, t[:2, :, None] % V),
    "log-probabilities are needed": lambda x, t: (F.nll_loss((y := x[0].log_softmax(1)), t[0]), y),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert not losses_in(check(NEAR_MISSES[name], logits("cpu"), labels("cpu")))


LOSS_ALONE = {
    "rows in another order": lambda y, t: flat_loss(y.transpose(0, 1), t.T),
    "a number over the logits": lambda y, t: flat_loss(2 / (y.abs() + 1), t),
    "classes on another axis": lambda y, t: F.cross_entropy(y, t[:, :1].expand(B, V) % T),
    "rows of another length": lambda y, t: F.cross_entropy(y.view(V, -1), t.new_ones(V)),
}


@pytest.mark.parametrize("name", LOSS_ALONE)
def test_near_misses_of_the_linear_layer(name):
    compiled = check(
        lambda x, w, t: LOSS_ALONE[name](F.linear(x, w), t), *head("cpu"), labels("cpu")
    )
    # Inductor makes the gradient where a pointwise op reads it.
    is_mapped = name in ("rows in another order", "a number over the logits")
    assert losses_in(compiled) == FUSED_LOSS[: 1 if is_mapped else 2]


def test_torch_func_is_left_to_stock():
    per_example = torch.func.vmap(torch.func.grad(F.cross_entropy))
    x, target = logits("cpu").detach(), labels("cpu")
    assert not losses_in(check(lambda x, t: per_example(x, t), x, target))


def test_a_bad_target_raises():
    with pytest.raises(IndexError, match=f"target {V} is out of range"):
        compile_and_run(flat_loss, logits("cpu"), torch.full((B, T), V))


@pytest.mark.parametrize("fuses_layer", [False, True])
def test_fires_by_default_on_a_vocabulary(device, fuses_layer):
    rows, width, dtype = (
        (8192, 512, torch.bfloat16) if device == "cuda" else (256, 16, torch.float32)
    )
    x, matrix = (logits(device, (n, width), dtype) for n in (rows, 50257))
    target = labels(device, (rows,), 50257)

    def loss(x, matrix):
        return F.cross_entropy((F.linear(x, matrix) if fuses_layer else x).float(), target)

    operands = (x, matrix) if fuses_layer else (F.linear(x, matrix), matrix)
    variant = compile_variant(loss, with_rules=True)
    variant(*operands)
    assert (
        "fastops::_head_stats" if fuses_layer else "fastops::_cross_entropy_stats"
    ) in kernels_run(variant, *operands)


def test_small_problems_are_left_alone(device):
    compiled = check(
        lambda x, w, t: flat_loss(F.linear(x, w), t), *head(device), labels(device), force=False
    )
    assert not compiled.kernels
