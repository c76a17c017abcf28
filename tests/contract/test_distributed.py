"""Two processes, which talk by gloo on the loopback device."""

import copy
import itertools
import math
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.trainer_pt_utils import LabelSmoother

import fastops
from fastops._tools.profiling import kernels_run

from ..conftest import needs_gpu
from ..helpers import assert_same
from ..models import MODELS, VOCABULARY
from .ops import OPS, map_tensors, tensors, values


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class _Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.embedding(tokens).softmax(1).log()), tokens.flip(0))


def _data_parallel_training(mesh):
    batches = torch.randint(50, (2, 2, 40))  # steps, ranks, tokens
    fastops.enable(force=True)
    replicate = partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    for wrap in (replicate, partial(fully_shard, mesh=mesh)):
        torch.compiler.reset()
        alone = _Classifier()
        model = wrap(copy.deepcopy(alone))
        compiled = torch.compile(model)
        for step in batches:
            expected = [alone(tokens) for tokens in step]
            (sum(expected) / 2).backward()
            loss = compiled(step[dist.get_rank()])
            loss.backward()
            torch.testing.assert_close(loss, expected[dist.get_rank()])
            torch.testing.assert_close(
                [_whole(p.grad) for p in model.parameters()], [p.grad for p in alone.parameters()]
            )
        ran = kernels_run(lambda model=compiled: model(batches[0, 0]).backward())
        assert {
            "fastops::_head_stats",
            "fastops::_log_softmax_",
            "fastops::_segment_reduce",
        } <= {*ran}
        before = [(id(p), _whole(p.grad).clone()) for p in model.parameters()]
        assert any(decision.fired for decision in fastops.explain(model, batches[0, 0]))
        assert [id(p) for p in model.parameters()] == [identity for identity, _ in before]
        gradients = fastops.compare(model, batches[1, dist.get_rank()]).gradients
        assert gradients.largest < 1e-5 < gradients.scale
        assert_same([(id(p), _whole(p.grad)) for p in model.parameters()], before)


def _fused_heads(mesh):
    """The loss is the model's own, or is made outside it, as the Trainer's label smoother does."""
    batches = torch.randint(3, VOCABULARY, (2, 2, 3, 9))  # steps, ranks, sequences, tokens

    def loss_of(model, tokens, smooths):
        if smooths:
            return LabelSmoother()(model(input_ids=tokens), tokens, shift_labels=True)
        return model(input_ids=tokens, labels=tokens).loss

    def shard(model):
        for part in (model.model.layers[0], [model.lm_head, model.model.embed_tokens], model):
            fully_shard(part, mesh=mesh)
        return model

    replicate = partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
    warnings.filterwarnings("error", "fastops.fuse_head")
    for wrap, smooths in itertools.product((replicate, shard), (False, True)):
        alone = MODELS["Gemma 2"]()
        model = wrap(fastops.fuse_head(copy.deepcopy(alone)))
        for step in batches:
            (sum(loss_of(alone, tokens, smooths) for tokens in step) / 2).backward()
            loss = loss_of(model, step[dist.get_rank()], smooths)
            assert "fastops::_head_stats" in kernels_run(loss.backward) or not smooths
            torch.testing.assert_close(
                [_whole(p.grad) for p in model.parameters()], [p.grad for p in alone.parameters()]
            )


def _heads_sharded_by_classes(mesh):
    """Unevenly, and with no collective larger than the input's gradient."""
    x, matrix, bias, teacher_x, teacher_matrix = (
        torch.randn(shape, dtype=torch.float64, device=mesh.device_type, requires_grad=True)
        for shape in [(2, 3, 4), (37, 4), (37,), (2, 3, 5), (37, 5)]
    )
    target = torch.tensor([[0, 36, -100], [18, 19, 7]], device=mesh.device_type)
    masked = bias.detach().masked_fill(torch.arange(37, device=x.device) > 18, -math.inf)

    def token_stats(x, matrix, bias, target):
        *floats, argmax = fastops.linear_token_stats(
            x, matrix, target, linear_bias=bias, temperature=0.7, softcap=3.0
        )
        return floats[0] + 2 * floats[1] + 3 * floats[2] + argmax

    def entropy(x, matrix, bias):
        return fastops.linear_token_stats(x, matrix, target % 9, linear_bias=bias).entropy

    def loss(x, matrix, bias, target, weight, **options):
        return fastops.linear_cross_entropy(
            x, matrix, target, linear_bias=bias, weight=weight, **options
        )

    for of_x in (Replicate(), Shard(0)):
        places = [of_x, Shard(0), Shard(0)]
        _check_sharded(mesh, token_stats, (x, matrix, bias, target), places)
        _check_sharded(mesh, entropy, (x, matrix, masked), places)
        for rest in [
            (target, None),
            (target, bias.detach().abs()),
            ((x @ matrix.T).detach().cos(), None),
        ]:
            _check_sharded(mesh, loss, (x, matrix, bias, *rest), places, label_smoothing=0.1)
        for beta in (0.0, 0.3, 1.0):
            layers = x, matrix, teacher_x, teacher_matrix
            _check_sharded(
                mesh,
                fastops.linear_divergence,
                layers,
                [of_x, Shard(0)] * 2,
                beta=beta,
                temperature=2.0,
            )

    sharded = distribute_tensor(matrix.detach(), mesh, [Shard(0)]).requires_grad_()
    with _Collectives() as sent:
        fastops.linear_token_stats(x, sharded, target).entropy.full_tensor().sum().backward()
        fastops.linear_cross_entropy(x, sharded, target).full_tensor().backward()
    assert sharded.grad.placements == (Shard(0),)
    assert max(sent.sizes, default=0) <= x.numel()
    assert sent.sizes or mesh.size() == 1


class _Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op.namespace == "_c10d_functional" and "all_" in op.name():
            self.sizes.append(args[0].numel())
        return op(*args, **kwargs or {})


def _check_sharded(mesh, function, args, placements, **keywords):
    """`placements` are those of the leading tensors. The rest stay plain."""
    placements = iter(placements)

    def place(tensor):
        placement = next(placements, None)
        tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return tensor if placement is None else distribute_tensor(tensor, mesh, [placement])

    def evaluate(args):
        result = _whole(values(function(*args, **keywords)))
        trained = [t for t in tensors(args) if t.requires_grad]
        return result, *map(_whole, torch.autograd.grad(result.sin().sum(), trained))

    # By the second time, no placement is left.
    torch.testing.assert_close(*(evaluate(map_tensors(place, args)) for _ in range(2)))


def _every_function_on_dtensors(mesh):
    for op in (op for op in OPS if hasattr(fastops, op.name)):
        args = op.spell(*op.sample((5, 7, 3), 1, torch.float64, requires_grad=True))
        for first, second in itertools.product(
            [Shard(0), Shard(1), Shard(2), Replicate()], [None, Shard(0)]
        ):
            _check_sharded(mesh, getattr(fastops, op.name), args, [first, second], **op.keywords)
        sharded = distribute_tensor(args[0].detach(), mesh, [Shard(0)])
        assert op.kernels == () or kernels_run(getattr(fastops, op.name), sharded, *args[1:])

    x, matrix = (torch.randn(rows, 6, requires_grad=True) for rows in (5, 6))
    target, weight = torch.tensor([-100, -100, -100, 2, 5]), torch.rand(6)
    for axis, reduction in itertools.product((0, 1), ("mean", "sum")):
        places = [Shard(axis), Shard(0), Shard(0)]
        for rest in [(target,), (target, weight), (torch.rand(5, 6), weight)]:
            _check_sharded(mesh, fastops.cross_entropy, (x, *rest), places, reduction=reduction)
        head = x, matrix, target
        _check_sharded(mesh, fastops.linear_cross_entropy, head, places, reduction=reduction)

    rows = distribute_tensor(x.detach(), mesh, [Shard(0)])
    assert fastops.log_softmax(rows, 1).placements == (Shard(0),)
    mean = DTensor.from_local(torch.full((6,), float(dist.get_rank())), mesh, [Partial("avg")])
    (result := fastops.bias_add(rows, mean.requires_grad_()).full_tensor()).sum().backward()
    assert_same((result, mean.grad.full_tensor()), (x + 0.5, torch.full((6,), 5.0)))
    compiled = torch.compile(fastops.cross_entropy, fullgraph=True, backend="aot_eager")
    _check_sharded(mesh, compiled, (x[1:], target[1:]), [Shard(0), Shard(0)])


def _run(rank, store, checks):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for check in checks:
        torch.manual_seed(0)
        check(mesh)
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_fsdp_and_dtensors(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    checks = (
        _every_function_on_dtensors,
        _heads_sharded_by_classes,
        _data_parallel_training,
        _fused_heads,
    )
    torch.multiprocessing.spawn(_run, (tmp_path / "store", checks), nprocs=2)


@needs_gpu
def test_a_sharded_head_under_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        _heads_sharded_by_classes(dist.device_mesh.init_device_mesh("cuda", (1,)))
    finally:
        dist.destroy_process_group()
