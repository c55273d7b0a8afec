"""The PyTorch reference for manifold-constrained hyper-connections (mHC), as in DeepSeek-V4.

A token has several residual streams: `streams` is [num_tokens, num_streams, hidden_size]. Before
each sublayer, one projection of all of a token's streams gives three sets of coefficients:

- `pre` [num_streams] sums the streams into the sublayer's input;
- `post` [num_streams] scales the sublayer's output for each stream;
- `comb` [num_streams, num_streams] mixes the streams. Sinkhorn's iteration makes its rows and its
  columns sum to 1.

The sublayer's *write-back* is `new[j] = post[j] * output + sum(comb[i, j] * streams[i] for i)`.
Coefficients are in float32. The head, which follows the last layer, has only `pre`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class StreamWrite(NamedTuple):
    """What a sublayer writes back."""

    output: Tensor  # [num_tokens, hidden_size]
    mix: Tensor  # [num_tokens, num_streams + num_streams**2] float32: `post`, then `comb` by rows


class StreamRead(NamedTuple):
    """The weights and settings with which a sublayer, or the head, reads the streams."""

    fn: Tensor  # [num_coefficients, num_streams * hidden_size] float32: pre, post, then comb
    base: Tensor  # [num_coefficients] float32: the bias
    scale: Tensor  # [3, or 1 for the head] float32: a factor for each set, before the bias
    rms_eps: float  # of the weightless RMSNorm before `fn`
    eps: float  # added to `pre`, to `comb` and to Sinkhorn's sums
    sinkhorn_iters: int
    norm_weight: Tensor  # [hidden_size] of the RMSNorm on the sublayer's input
    norm_eps: float


def write_streams(streams: Tensor, write: StreamWrite) -> Tensor:
    num_streams = streams.shape[1]
    post = write.mix[:, :num_streams]
    comb = write.mix[:, num_streams:].unflatten(1, (num_streams, num_streams))
    written = post[:, :, None] * write.output[:, None].float()
    return (written + comb.mT @ streams.float()).to(streams.dtype)


def read_streams(
    streams: Tensor, write: StreamWrite | None, read: StreamRead
) -> tuple[Tensor, Tensor, Tensor]:
    """The streams after any `write`, the sublayer's normalized input, and its `StreamWrite.mix`."""
    if write is not None:
        streams = write_streams(streams, write)
    _, num_streams, hidden_size = streams.shape
    flat = streams.flatten(1).float()
    logits = F.linear(F.rms_norm(flat, flat.shape[1:], None, read.rms_eps), read.fn)

    pre = torch.sigmoid(logits[:, :num_streams] * read.scale[0] + read.base[:num_streams])
    x = ((pre + read.eps)[:, :, None] * streams).sum(1).to(streams.dtype)
    x = F.rms_norm(x, (hidden_size,), read.norm_weight, read.norm_eps)
    if len(read.fn) == num_streams:
        return streams, x, logits.new_empty((len(x), 0))

    sizes = [num_streams, num_streams, num_streams**2]
    _, post_logits, comb_logits = logits.split(sizes, 1)
    _, post_base, comb_base = read.base.split(sizes)
    post = 2 * torch.sigmoid(post_logits * read.scale[1] + post_base)
    comb_logits = (comb_logits * read.scale[2] + comb_base).unflatten(1, (num_streams, num_streams))
    comb = _sinkhorn(comb_logits, read.sinkhorn_iters, read.eps)
    return streams, x, torch.cat([post, comb.flatten(1)], 1)


def _sinkhorn(logits: Tensor, num_iters: int, eps: float) -> Tensor:
    """Normalize rows and columns in turn. The first time, a softmax does it for the rows."""
    comb = logits.softmax(2) + eps
    for iteration in range(num_iters):
        if iteration:
            comb = comb / (comb.sum(2, keepdim=True) + eps)
        comb = comb / (comb.sum(1, keepdim=True) + eps)
    return comb
