"""A head's matmuls in torch's ops, which write into the buffers of its chunks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _compat, _gpu

# A GPU's fast matmuls need rows of whole 16 bytes, and are quickest on whole tiles.
TILE = 128


def multiply(total: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """Sets `total` to `a @ b`, or adds that to it. It may be float32 where they have 16 bits."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=int(adds))
    elif total.is_cuda and (a.dtype == torch.float16 or _gpu.capability(a.get_device()) >= (8, 0)):
        torch.addmm(total, a, b, total.dtype, beta=int(adds), out=total)
    elif a.dtype == torch.float16:  # the CPU has no such matmul, and a float16 product can overflow
        total.addmm_(a.float(), b.float(), beta=int(adds))
    else:
        (total.add_ if adds else total.copy_)(a @ b)


class Layer:
    """Makes chunks of logits, each in the place of the last."""

    def __init__(self, matrix: Tensor, bias: Tensor | None = None, *, rows: int) -> None:
        if matrix.is_cuda and matrix.size(0) * matrix.itemsize % 16:
            # The gradient of the extra logits is zero.
            padding = -matrix.size(0) % TILE
            matrix = F.pad(matrix, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding))
        self.matrix, self._bias = matrix, bias
        # MKL takes up to twice as long as oneDNN on a few rows, and a weight that is transposed.
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        is_plain = matrix.is_cpu and matrix.dtype == torch.float32 and matrix.is_contiguous()
        self._uses_onednn = has_onednn and is_plain and matrix.size(1) > 0
        self._buffer = matrix.new_empty(0 if self._uses_onednn else rows, matrix.size(0))

    def __call__(self, x: Tensor) -> Tensor:
        if self._uses_onednn:
            bias = None if self._bias is None else self._bias.contiguous()
            return _compat.onednn_linear(x.contiguous(), self.matrix, bias)
        logits = self._buffer if x.size(0) == self._buffer.size(0) else self._buffer[: x.size(0)]
        if self._bias is None:
            return torch.mm(x, self.matrix.T, out=logits)
        return torch.addmm(self._bias, x, self.matrix.T, out=logits)
