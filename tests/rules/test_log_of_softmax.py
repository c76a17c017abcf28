import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

import fastops

from .graphs import check, compile_and_run

_module = torch.nn.Softmax(dim=1)


def _in_place_under_its_old_name(x):
    probabilities = x.softmax(1)
    probabilities.log_()
    return probabilities


_SPELLINGS = {
    "function": lambda x: torch.log(torch.softmax(x, 1)),
    "keywords": lambda x: torch.log(input=torch.softmax(input=x, dim=-1, dtype=torch.float32)),
    "functional": lambda x: F.softmax(x, dim=1).log(),
    "implicit dim": lambda x: F.softmax(x).log(),
    "special": lambda x: torch.special.softmax(x, 1).log(),
    "method": lambda x: x.softmax(1).log(),
    "module": lambda x: _module(x).log(),
    "aten": lambda x: torch.ops.aten.log.default(torch.ops.aten.softmax.int(x, 1)),
    "in-place method": lambda x: x.softmax(1).log_(),
    "in-place function": lambda x: torch.log_(x.softmax(1)),
    "in place, old name": _in_place_under_its_old_name,
}


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("spelling", _SPELLINGS)
def test_spellings_are_stable(device, spelling):
    x = torch.tensor([[0.0, 200, 1]], device=device, requires_grad=True)
    compiled = compile_and_run(lambda x: -_SPELLINGS[spelling](x), x)
    assert compiled.results[0].tolist() == [[200, 0, 199]]
    assert compiled.results[1].isfinite().all()
    assert_expected_inline(
        compiled.text,
        """\
fastops._log_softmax(float32, 1, float32, 1.0)
aten.neg(float32)
--
aten.neg(float32)
fastops._log_softmax_backward(float32, float32, 1, float32, 1.0)""",
    )


@pytest.mark.parametrize("softmax", [torch.softmax, fastops.softmax], ids=["torch", "fastops"])
def test_small_tensors_are_stable_by_default(device, softmax):
    x = torch.tensor([0.0, 200, 1], device=device, requires_grad=True)
    value, gradient = compile_and_run(lambda x: softmax(x, 0).log(), x, force=False).results
    assert value.tolist() == [-200, 0, -199]
    assert gradient.isfinite().all()


def test_stock_is_not_stable():
    fastops.disable("log_of_softmax")
    x = torch.tensor([0.0, 200, 1], requires_grad=True)
    value, gradient = compile_and_run(lambda x: x.softmax(0).log(), x, force=False).results
    assert value.isinf().any()
    assert gradient.isnan().any()


def _is_stable(function):
    x = torch.tensor([[0.0, 200, 1]], requires_grad=True)
    return all(result.isfinite().all() for result in compile_and_run(function, x).results)


def _entropy(x):
    p = x.softmax(1)
    return (-p * p.log()).sum(1)


def _edits_input(x):
    x = x.clone()
    p = x.softmax(1)
    x.mul_(2)
    return p.log(), x


def _edits_result(x):
    return x.softmax(1).log().mul_(2)


def _reads_a_view(x):
    p = x.softmax(1)
    first = p[:, 0] * 2
    return p.log(), first


@pytest.mark.parametrize("function", [_entropy, _edits_input, _edits_result, _reads_a_view])
def test_other_users_and_edits(function):
    x = torch.randn(4, 6, requires_grad=True)
    check(function, x)
    assert _is_stable(function)


def _edits_probabilities(x):
    p = x.softmax(1)
    p.mul_(2)
    return p.log()


def _edits_a_view(x):
    p = x.softmax(1)
    p[0].add_(1)
    return p.log()


def _writes_through_out(x):
    p = x.softmax(1)
    torch.mul(p, 2, out=p)
    return p.log()


def _in_place_under_a_view(x):
    p = x.softmax(1)
    view = p.view(-1)
    p.log_()
    return view


@pytest.mark.parametrize(
    "function",
    [
        _edits_probabilities,
        _edits_a_view,
        _writes_through_out,
        lambda x: (x.softmax(1) + 1e-3).log(),
        lambda x: x.softmax(1).log2(),
        lambda x: x.softmax(1).log1p(),
    ],
)
def test_near_misses(function):
    assert "_log_softmax" not in check(function, torch.randn(4, 6)).kernels


def test_a_view_sees_a_logarithm_in_place():
    check(_in_place_under_a_view, torch.randn(4, 6))


def test_a_logarithm_without_gradient_stays_so():
    def function(x, y):
        p = x.softmax(1)
        with torch.no_grad():
            logarithm = p.log()
        logarithm *= y
        return logarithm, p

    check(function, *(torch.randn(4, 6, requires_grad=True) for _ in range(2)))


@pytest.mark.parametrize("is_on_alias", [False, True])
def test_a_hook_on_the_probabilities_still_runs(is_on_alias):
    if is_on_alias and torch.__version__ < "2.13":
        pytest.skip("stock drops the hook")

    def function(x):
        p = x.softmax(1)
        logarithm = p.log()
        (p.float() if is_on_alias else p).register_hook(lambda grad: grad * 2)
        return logarithm

    check(function, torch.randn(4, 6, requires_grad=True))


def test_a_positional_dtype():
    def function(x):
        return torch.special.softmax(x, -1, torch.float64).log()

    check(function, torch.randn(4, 6, requires_grad=True))
    assert _is_stable(function)


def test_nested_tensors_are_left_alone():
    def function(nested):
        return nested.softmax(1).log().values()

    nested = torch.nested.nested_tensor([torch.randn(3, 5), torch.randn(2, 5)], layout=torch.jagged)
    torch.testing.assert_close(torch.compile(function)(nested), function(nested))


def test_a_logarithm_inside_a_checkpoint():
    def function(x):
        softmax = x.softmax(1)
        return checkpoint(lambda: softmax.log(), use_reentrant=False)

    check(function, torch.randn(4, 6, requires_grad=True))
    assert _is_stable(function)


def test_autocast(device):
    def function(x):
        with torch.autocast(device, torch.bfloat16):
            return -x.softmax(1).log()

    x = torch.randn(4, 6, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert check(function, x).kernels == ["_log_softmax", "_log_softmax_backward"]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda t: f(t).sin().sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
        lambda f, x: torch.vmap(f)(x),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_inside_torch_func(transform):
    def function(x):
        return transform(lambda t: t.softmax(-1).log(), x)

    check(function, torch.randn(4, 6))
    x = torch.tensor([[0.0, 200, 1]])
    assert compile_and_run(function, x).results[0].isfinite().all()
