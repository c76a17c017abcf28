"""Triton's interpreter, made quicker, and stricter about memory."""

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from fastops._ops.index import segment
from fastops._triton import launcher
from fastops._triton.segment import csr
from fastops._triton.segment import plan as segment_plan


def _patch_the_language_once_a_launch(monkeypatch):
    """The interpreter does so at each call of a device function, which is most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)


def _check_addresses(monkeypatch):
    """Each load and store must stay within the storage of one argument of its launch."""
    launch, spans = interpreter.GridExecutor.__call__, []

    def launch_with_spans(executor, *args, **kwargs):
        given = (a.base if isinstance(a, TensorDescriptor) else a for a in tree_leaves(args))
        storages = (arg.untyped_storage() for arg in given if isinstance(arg, torch.Tensor))
        spans[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return launch(executor, *args, **kwargs)

    def guard(name, mask_at):
        access = getattr(interpreter.InterpreterBuilder, name)

        def guarded(builder, *args, **options):
            addresses = args[0].data[np.asarray(args[mask_at].data, bool)]
            if addresses.size:
                first, last = int(addresses.min()), int(addresses.max())
                assert any(begin <= first and last < end for begin, end in spans), "out of bounds"
            return access(builder, *args, **options)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, guarded)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_with_spans)
    guard("create_masked_load", mask_at=1)
    guard("create_masked_store", mask_at=2)


def _add_through_descriptors(monkeypatch):
    """The interpreter lacks that."""

    def atomic_add(descriptor, offsets, value, **_):
        descriptor.store(offsets, descriptor.load(offsets) + value)

    monkeypatch.setattr(tl.core.tensor_descriptor_base, "atomic_add", atomic_add)


def _use_fewer_programs(monkeypatch):
    """The interpreter's time goes by their number."""
    choose = segment_plan.choose

    def choose_larger(work):
        tile = choose(work)
        more = 1 if tile.sparse else 8
        return tile._replace(
            rows=more * tile.rows, span=more * tile.span, columns=4 * tile.columns, chunks=4
        )

    monkeypatch.setattr(launcher, "hardware", lambda device: launcher.Hardware(4, False))
    monkeypatch.setattr(segment_plan, "choose", choose_larger)
    monkeypatch.setattr(csr, "_QUERIES", 512)
    monkeypatch.setattr(csr, "_SEARCHES", 4096)


def set_up(monkeypatch):
    _patch_the_language_once_a_launch(monkeypatch)
    _check_addresses(monkeypatch)
    _add_through_descriptors(monkeypatch)
    _use_fewer_programs(monkeypatch)
    monkeypatch.setattr(segment, "_WIDEST_UNSORTED", 0)  # a GPU always sorts
