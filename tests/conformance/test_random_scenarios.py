"""Whatever stock torch.compile gets right, it gets right with every rule forced on."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._functorch import config as autograd_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx

import fastops

from .scenarios import EVENTS, MATCHES, Scenario, draw


@contextlib.contextmanager
def without_codegen():
    """Inductor stops at the partitioned graphs, which then run op by op: ten times as quick."""
    with (
        mock.patch.object(
            compile_fx, "_compile_fx_inner", lambda gm, *_, **__: make_boxed_func(gm)
        ),
        autograd_config.patch(enable_autograd_cache=False),
    ):
        yield


def _difference(scenario, device, earlier=()):
    """What went wrong under the current switches, if anything did."""
    expected = scenario.play(scenario.function(), device)
    try:
        for played in (*earlier, scenario):
            torch.compiler.reset()
            compiled = torch.compile(played.function(), dynamic=played.dynamic)
            with autograd_config.patch(activation_memory_budget=played.memory_budget):
                actual = played.play(compiled, device)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    except Exception as error:
        return error
    return None


def check(scenario, *settings):
    fastops.enable(force=True)
    if error := _difference(scenario, *settings):
        fastops.disable()
        if not _difference(scenario, *settings):
            raise AssertionError(scenario) from error
        pytest.skip("stock gets it wrong too")


@pytest.mark.parametrize("seed", range(5 * len(MATCHES)))
def test_edits_hooks_numbers_and_checkpoints(device, seed):
    with without_codegen():
        check(draw(seed), device)


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("match", ["log of softmax", "nll", "head"])
def test_each_event_in_the_middle_of_a_match(match, event):
    """Chance alone would seldom put an event there, on the tensor that matters."""
    own = {"reads_input": False, "trains_table": False}
    scenarios = (Scenario(match, ((event, 1, on),), **own) for on in (1, 2))
    with without_codegen():
        for scenario in filter(Scenario.is_right_in_eager_mode, scenarios):
            check(scenario, "cpu")


_CACHED = ["head", "capped head", "log-probs", "messages"]


@pytest.mark.parametrize("match", _CACHED)
@pytest.mark.codegen
def test_a_second_backward_after_a_similar_program_has_warmed_the_caches(device, match):
    check(Scenario(match, backwards=2), device, [Scenario(match, smoothing=0.1, numbers=(3.0,))])


@pytest.mark.parametrize("match", _CACHED[1:])
def test_numbers_that_vary_through_warm_caches(device, match):
    scenario = Scenario(match, numbers=(2.0, 3.0, 5.0), dynamic=True)
    check(scenario, device, [replace(scenario, numbers=(7.0,))])
