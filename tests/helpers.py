import math
import os
import subprocess
import sys
import textwrap

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def dtype_id(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def ulps(actual, exact, scale):
    """The largest error, in units in the last place of `actual`'s dtype at `scale`."""
    info = torch.finfo(actual.dtype)
    unit = info.eps * 2 ** scale.clamp(min=info.tiny).log2().floor()
    errors = (actual.double() - exact).abs() / unit
    return errors.nan_to_num(0, 0).max().item() if errors.numel() else 0


def row_scale(tensor, dim):
    magnitudes = tensor.detach().double().abs().nan_to_num(0, 0)
    return magnitudes.amax(dim, keepdim=True) if tensor.numel() else magnitudes.new_ones(())


def assert_accurate(actual, exact, scale, stock=None, terms=None):
    """Within 2 ulp of the float64 result `exact`, or twice as far as `stock` is.

    `terms` counts the elements of the input, if the result has fewer.
    """
    assert actual.shape == exact.shape
    rounded = exact.to(actual.dtype)
    assert torch.equal(actual.isnan(), rounded.isnan())
    assert torch.equal(actual == math.inf, rounded == math.inf)
    assert torch.equal(actual == -math.inf, rounded == -math.inf)
    if actual.dtype == torch.float64:
        # Here `exact` is stock's own result, which is off by up to 4 + sqrt(terms) ulp itself.
        bound = 2 * (4 + math.sqrt((terms or exact.numel()) / max(scale.numel(), 1)))
    else:
        bound = max(2, 0 if stock is None else 2 * ulps(stock, exact, scale))
    error = ulps(actual, exact, scale)
    assert error <= bound, f"{error:.2f} ulp on {list(actual.shape)}; the bound is {bound:.2f}"


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def run_python(*arguments, check=True, **environment):
    """A fresh interpreter. A single argument is source code."""
    if len(arguments) == 1:
        arguments = ("-c", textwrap.dedent(arguments[0]))
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("FASTOPS")
    }
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
