"""`fuse_head` on a bare layer: lazy logits behave as stock's do, whatever is done with them."""

import copy
import gc
import io
import math
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastops
from fastops._tools.profiling import footprint

B, T, H, V = 3, 6, 4, 50

pytestmark = pytest.mark.filterwarnings("error:fastops.fuse_head")


def flat(z, t, **options):
    return F.cross_entropy(z.reshape(-1, V), t.reshape(-1), **options)


def both(device, function):
    """The results of `function(logits, target)` and the gradients, without and with fusing."""
    head, x = nn.Linear(H, V, device=device), torch.randn(B, T, H, device=device)
    target, found = torch.randint(V, (B, T), device=device), []
    for layer in (head, fastops.fuse_head(copy.deepcopy(head))):
        leaf = x.clone().requires_grad_()
        results = function(layer(leaf), target)
        loss, *others = results if isinstance(results, tuple) else (results,)
        (loss.sum() / 3).backward()
        others = [t.clone() for t in others]
        found.append([loss, *others, leaf.grad, *(p.grad for p in layer.parameters())])
    return found


def _smoothed(z, t):
    surprise = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    picked = surprise.gather(dim=-1, index=t[:, 1:, None]).masked_fill_(t[:, 1:, None] < 9, 0)
    return picked.sum() + surprise.sum(dim=-1, keepdim=True, dtype=torch.float32).mean() / V


FUSED = {
    "plain": lambda z, t: flat(z.float(), t.masked_fill(t < 9, -100), reduction="sum"),
    "module": lambda z, t: nn.CrossEntropyLoss(label_smoothing=0.1)(z.transpose(1, 2), t),
    "weights": lambda z, t: flat(z, t, weight=torch.arange(V).to(z.device) + 1.0, reduction="none"),
    "scale": lambda z, t: flat(0.3 * z / 2, t),
    "cap": lambda z, t: flat(torch.tanh(z / 0.7) * -0.9, t),
    "shift": lambda z, t: flat(z[:, :-1], t[:, 1:]) + F.cross_entropy(z[:, -1], t[:, 0]),
    "nll_loss": lambda z, t: F.nll_loss(z.log_softmax(2).flatten(0, 1), t.flatten()),
    "smoothing by hand": _smoothed,
    "a bias": lambda z, t: flat(z * 0.5 + torch.arange(V, device=z.device)[None] / 9, t),
    "mean": lambda z, t: z.log_softmax(-1).mean(-1),
    "accuracy": lambda z, t: (flat(z, t), z.detach().argmax(-1)),
    "logits that are read later": lambda z, t: (flat(z, t), z, z.view(-1, V), (z * 2).detach()),
    "logits that are logged": lambda z, t: (flat(z, t), z.detach().softmax(-1).max()),
}


@pytest.mark.parametrize("name", FUSED)
def test_losses_that_fuse(device, name):
    expected, actual = both(device, FUSED[name])
    torch.testing.assert_close(actual, expected)


def _edits_a_view(z, t):
    before, z = z * 2, z.float()
    z[:, 1:].div_(0.5)
    z[..., 0] = -math.inf
    return flat(z, t.clamp(min=1)) + flat(before, t)


def _with_a_hook(z, t):
    z.register_hook(lambda grad: grad.clamp(min=-0.01))
    return flat(z / 2, t)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def _retains_its_gradient(z, t):
    z.retain_grad()
    flat(z, t).backward(retain_graph=True)
    return flat(z, t), z.grad.clone()


NOT_FUSED = {
    "logsumexp": lambda z, t: flat(z, t) + z.logsumexp(-1).square().mean(),
    "div_": _edits_a_view,
    "a hook": _with_a_hook,
    "an autograd function": lambda z, t: flat(_Reversed.apply(z), t),
    "add": lambda z, t: flat(z + 1, t),
    "more than one loss": lambda z, t: flat(z, t) + flat(z, t.flip(1)),
    "__getitem__": lambda z, t: F.cross_entropy(z[t > 9], t[t > 9]),
    "transpose": lambda z, t: flat(z.transpose(0, 1), t.T),
    "log_softmax": lambda z, t: z.log_softmax(1).sum(-1),
}


@pytest.mark.parametrize("reader", NOT_FUSED)
def test_other_losses_are_right_and_say_why(device, reader):
    with pytest.warns(UserWarning, match=f"fuse_head: the logits are stored.*{reader}") as warned:
        expected, actual = both(device, NOT_FUSED[reader])
    assert len([w for w in warned if "fuse_head" in str(w.message)]) == 1
    torch.testing.assert_close(actual, expected)


def test_the_gradient_of_the_logits_can_be_had(device):
    for function in (
        _retains_its_gradient,
        lambda z, t: (y := flat(z, t), torch.autograd.grad(y, z, retain_graph=True)[0]),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected, actual = both(device, function)
        torch.testing.assert_close(actual, expected)


def test_a_head_that_has_given_up_is_a_plain_layer():
    head, x = fastops.fuse_head(nn.Linear(H, V)), torch.randn(9, H)
    with pytest.warns(UserWarning, match="`square`"):
        head(x).square().sum().backward()
    assert type(head(x)) is torch.Tensor


def test_logits_that_inference_reads_are_plain_from_then_on():
    head, x = fastops.fuse_head(nn.Linear(H, V)), torch.randn(9, H)
    with torch.no_grad():
        head(x)[-1].softmax(-1)
        assert type(head(x)) is torch.Tensor
    assert type(head(x)) is not torch.Tensor


def test_a_frozen_head_that_training_reads_says_so():
    head = fastops.fuse_head(nn.Linear(H, V).requires_grad_(False))
    with pytest.warns(UserWarning, match="`add`"):
        head(torch.randn(9, H)) + torch.zeros(9, V, requires_grad=True)


def _gradients(device, step):
    """Of `step(head, x, target)` in a second call, without and with fusing."""
    head, x = nn.Linear(H, V, device=device), torch.randn(B, T, H, device=device)
    target, found = torch.randint(V, (B, T), device=device), []
    for layer in (head, fastops.fuse_head(copy.deepcopy(head))):
        leaf = x.clone().requires_grad_()
        for _ in range(2):
            step(layer, leaf, target).backward()
        found.append([leaf.grad, *(p.grad for p in layer.parameters())])
    return found


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("loss", [None, flat, NOT_FUSED["logsumexp"]], ids=["head", "fused", "not"])
def test_under_a_checkpoint(device, reentrant, loss):
    def step(head, x, t):
        if loss is None:
            return flat(checkpoint(head, x, use_reentrant=reentrant) / 2, t) + x.square().sum()
        parts = zip(x.chunk(2, 1), t.chunk(2, 1), strict=True)
        of_part = lambda x, t: loss(head(x), t)  # noqa: E731
        return sum(checkpoint(of_part, *part, use_reentrant=reentrant) for part in parts)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, actual = _gradients(device, step)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["plain", "cap", "smoothing by hand", "an autograd function"])
def test_second_derivatives(device, name):
    def step(head, x, t):
        loss = (FUSED | NOT_FUSED)[name](head(x), t)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    with pytest.warns(UserWarning, match="create_graph"):
        expected, actual = _gradients(device, step)
    torch.testing.assert_close(actual, expected)


def test_logits_that_are_made_a_leaf():
    head, x, t = nn.Linear(H, V), torch.randn(9, H), torch.arange(9)
    found = []
    for layer in (head, fastops.fuse_head(copy.deepcopy(head))):
        with torch.no_grad():
            logits = layer(x)
        logits.requires_grad_()
        flat(logits, t).backward()
        found.append([logits.grad, *torch.autograd.grad(flat(logits, t), logits)])
    torch.testing.assert_close(found[1], found[0])


def test_exporting_and_tracing():
    model, x = nn.Sequential(fastops.fuse_head(nn.Linear(H, V))), torch.randn(9, H)
    expected = F.linear(x, *model.parameters())
    for strict in (False, True):
        sizes = [{0: torch.export.Dim("tokens")}]
        program = torch.export.export(model, (x,), dynamic_shapes=sizes, strict=strict)
        torch.testing.assert_close(program.module()(x[:3]), expected[:3])
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)
    torch.testing.assert_close(torch.jit.script(model)(x), expected)


class OwnLinear(nn.Linear):
    pass


@pytest.mark.parametrize("has_given_up", [False, True])
def test_pickling_a_head_of_another_class(has_given_up):
    head, x = fastops.fuse_head(OwnLinear(H, V)), torch.randn(9, H)
    if has_given_up:
        with pytest.warns(UserWarning, match="`square`"):
            head(x).square().sum().backward()
    loaded = pickle.loads(pickle.dumps(head))
    assert type(loaded) is type(head)
    assert isinstance(loaded, OwnLinear)
    assert loaded(x).tolist() == head(x).tolist()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its Dynamo overlooks the new class")
def test_a_head_that_has_given_up_no_longer_breaks_the_graph():
    head, x, graphs = fastops.fuse_head(nn.Linear(H, V)), torch.randn(9, H), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    step = torch.compile(lambda x: head(x.cos()).square().sum(), backend=backend)
    with pytest.warns(UserWarning, match="`square`"):
        step(x).backward()
    step(x).backward()
    assert {"cos", "square"} <= {node.target for node in graphs[-1].graph.nodes}


def test_logits_outlive_a_step_of_the_optimizer(device):
    head, x = fastops.fuse_head(nn.Linear(H, V, device=device)), torch.randn(9, H, device=device)
    logits, expected = head(x), F.linear(x, head.weight, head.bias).detach()
    F.cross_entropy(logits, torch.arange(9, device=device)).backward()
    torch.optim.SGD(head.parameters(), lr=1).step()
    x.zero_()
    assert isinstance(logits, torch.Tensor)
    assert logits.tolist() == expected.tolist()
    assert (logits.detach().cpu().numpy() == expected.cpu().numpy()).all()
    torch.save(head(x).detach(), file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor


def _scratch_of_a_chunk(x, head, autocasts):
    """With AVX-512 but no bfloat16 instructions, torch's matmul has its result in float32 too."""
    if not (autocasts and x.is_cpu):
        return 0
    chunk, weight = x[0].bfloat16(), head.weight.detach().bfloat16()
    out = chunk @ weight.T
    return footprint(lambda: torch.mm(chunk, weight.T, out=out)).peak_bytes


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("name", ["plain", "cap", "smoothing by hand"])
def test_the_logits_are_never_whole(device, name, autocasts, monkeypatch):
    monkeypatch.setitem(globals(), "V", classes := 50_000 if device == "cuda" else 8000)
    rows = 4096 if device == "cuda" else 512
    head = fastops.fuse_head(nn.Linear(16, classes, device=device))
    x, t = torch.randn(4, rows, 16, device=device), torch.randint(classes, (4, rows), device=device)

    def step():
        with torch.autocast(device, torch.bfloat16, autocasts):
            loss = FUSED[name](head(x), t)
        loss.backward()

    found, logits = footprint(step), t.numel() * classes
    assert found.peak_bytes - _scratch_of_a_chunk(x, head, autocasts) < logits * (2 - autocasts)
    assert found.matmul_flops <= 2 * logits * 16 * (3 if "hand" in name else 2)


def test_a_loss_keeps_no_copy_of_the_weight_after_its_backward():
    logits = fastops.fuse_head(nn.Linear(H, V))(torch.randn(B, T, H))
    weight = weakref.ref(logits._layer[1].untyped_storage())
    gc.disable()
    try:
        loss = _smoothed(logits, torch.zeros(B, T, dtype=torch.int64))
        del logits
        loss.backward()
        assert weight() is None
    finally:
        gc.enable()


def test_inference(device):
    head, x = fastops.fuse_head(nn.Linear(H, V, device=device)), torch.randn(B, T, H, device=device)
    target, expected = torch.zeros(B, T, device=device).long(), F.linear(x, *head.parameters())
    with torch.inference_mode():
        logits = head(x)
        torch.testing.assert_close(flat(logits, target), flat(expected, target))
        assert type(head(x[:, :1])) is torch.Tensor
    torch.testing.assert_close(logits, expected.detach())


@pytest.mark.parametrize(("rows", "compiles"), [(19, False), (31, True)])
def test_a_batch_that_is_too_small_to_gain(rows, compiles):
    head = fastops.fuse_head(nn.Linear(16, V))
    layer = torch.compile(head, backend="eager", fullgraph=True) if compiles else head
    with pytest.warns(UserWarning, match="too few tokens"):
        assert type(layer(torch.randn(rows, 16))) is torch.Tensor


def test_what_cannot_be_fused():
    with pytest.raises(TypeError, match="a module or a Trainer, but is a str"):
        fastops.fuse_head("gpt2")
    with pytest.warns(UserWarning, match="gives no head"):
        fastops.fuse_head(nn.Sequential(nn.Linear(H, V)))
    with pytest.warns(UserWarning, match="50 classes are too few"):
        fastops.fuse_head(nn.Linear(26, V))
    own = type("Quantised", (nn.Linear,), {"forward": lambda self, x: x})(H, V)
    with pytest.warns(UserWarning, match="is a Quantised"):
        fastops.fuse_head(own)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fastops.fuse_head(nn.Linear(H, V))(torch.randn(9, H + 1))
    with pytest.warns(UserWarning, match=r"torch\.func"):
        torch.vmap(fastops.fuse_head(nn.Linear(H, V)))(torch.randn(B, T, H))
