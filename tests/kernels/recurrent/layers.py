"""Recurrent layers with random weights, their steps, and what whole sequences should give."""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F

from stepgraph.kernels.recurrent import work as layout
from stepgraph.kernels.recurrent.calls import Conv, ScanParams, ScanState, StateWork
from stepgraph.kernels.recurrent.state_spec import ConvSpec, LinearAttentionSpec, SelectiveScanSpec
from tests.engines import DEVICE
from tests.kernels.steps import integers, normal

NUM_ENTRIES = 8
NUM_SLOTS = 4


class Layer:
    """`width` is that of a token's inputs, which `run` and `whole` split as the layer needs."""

    def __init__(self, specs, dtype, query_len):
        self.dtype = dtype
        self.interval = min(spec.best_checkpoint_interval(query_len) for spec in specs)
        self.states = [
            torch.full((NUM_ENTRIES, *shape), torch.nan, device=DEVICE).to(
                torch.float32 if is_float32 else dtype
            )
            for spec in specs
            for shape, is_float32 in spec.tensors(self.interval, query_len)
        ]

    def make_conv(self, num_channels, kernel_size, has_bias, activation):
        weight = normal(num_channels, 1, kernel_size, seed=1, dtype=self.dtype) / 2
        bias = normal(num_channels, seed=2, dtype=self.dtype) if has_bias else None
        self.conv = Conv(weight, bias, activation, self.states[0])

    def whole_conv(self, x):
        weight, bias, activation, _ = self.conv
        bias = None if bias is None else bias.double()
        padded = F.pad(x.double().t(), (weight.shape[2] - 1, 0))
        y = F.conv1d(padded, weight.double(), bias, groups=len(weight)).t()
        return F.silu(y) if activation else y


class ConvLayer(Layer):
    def __init__(self, dtype, query_len, width=600, kernel_size=3):
        super().__init__([ConvSpec(width, kernel_size)], dtype, query_len)
        self.width = width
        self.make_conv(width, kernel_size, True, "")

    def run(self, platform, x, work):
        return platform.causal_conv(x, self.conv, work)

    def whole(self, x):
        return self.whole_conv(x)


class LinearAttentionLayer(Layer):
    def __init__(self, dtype, query_len, has_delta_rule, sizes=(1, 2, 24, 20)):
        self.sizes = num_key_heads, num_heads, key_dim, value_dim = sizes
        self.has_delta_rule = has_delta_rule
        self.num_channels = 2 * num_key_heads * key_dim + num_heads * value_dim
        self.width = self.num_channels + 2 * num_heads
        specs = [ConvSpec(self.num_channels, 4), LinearAttentionSpec(*sizes)]
        super().__init__(specs, dtype, query_len)
        self.make_conv(self.num_channels, 4, not has_delta_rule, "silu")
        A_log = torch.linspace(-6, 0.5, num_heads, device=DEVICE)
        D = None if has_delta_rule else normal(num_heads, seed=3)
        limits = (0.0, 1e30) if has_delta_rule else (0.05, 1.5)
        self.params = ScanParams(A_log, normal(num_heads, seed=4), D, *limits)

    def split(self, x):
        return x.split([self.num_channels, self.sizes[1], self.sizes[1]], 1)

    def run(self, platform, x, work):
        x, dt, beta = self.split(x)
        beta = beta if self.has_delta_rule else None
        state = ScanState(*self.states[1:])
        return platform.linear_attention(x, dt, beta, self.conv, self.params, state, work)

    def whole(self, x):
        num_key_heads, num_heads, key_dim, value_dim = self.sizes
        x, dt, beta = self.split(x.double())
        A_log, dt_bias, D, dt_min, dt_max = self.params
        dt = F.softplus(dt + dt_bias).clamp(dt_min, dt_max)
        log_decay = -A_log.exp() * dt
        sizes = [num_key_heads * key_dim] * 2 + [num_heads * value_dim]
        if self.has_delta_rule:
            q, k, v = self.whole_conv(x).split(sizes, 1)
        else:
            v, k, q = self.whole_conv(x).split(sizes[::-1], 1)
        q, k = (y.view(len(x), -1, key_dim) for y in (q, k))
        q, k = (y.repeat_interleave(num_heads // num_key_heads, 1) for y in (q, k))
        v = v.view(len(x), num_heads, value_dim)
        if self.has_delta_rule:
            from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

            inputs = (y[None] for y in (q, k, v, log_decay, beta.sigmoid()))
            output, _ = torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)
            return output[0].flatten(1)
        # Mamba-2's dual form: masked attention over the whole sequence.
        total = log_decay.cumsum(0).t()
        mask = (total[:, :, None] - total[:, None, :]).clamp(max=0).exp().tril()
        output = torch.einsum("ihk,jhk,hij,jh,jhv->ihv", q, k, mask, dt, v)
        return (output + D[:, None] * v).flatten(1)


class SelectiveScanLayer(Layer):
    def __init__(self, dtype, query_len, sizes=(20, 12)):
        super().__init__([SelectiveScanSpec(*sizes)], dtype, query_len)
        self.sizes = [sizes[0], sizes[0], sizes[1], sizes[1]]
        self.width = sum(self.sizes)
        self.params = ScanParams(normal(*sizes) - 3, None, normal(sizes[0]), 0.0, 1e30)

    def run(self, platform, x, work):
        state = ScanState(*self.states)
        return platform.selective_scan(*x.split(self.sizes, 1), self.params, state, work)

    def whole(self, x):
        x, dt, B, C = x.double().split(self.sizes, 1)
        dt = F.softplus(dt)
        total = -dt.cumsum(0)[:, :, None] * self.params.A_log.exp()
        mask = (total[:, None] - total[None, :]).clamp(max=0).exp()
        causal = mask.new_ones(len(x), len(x)).tril()
        output = torch.einsum("ijcn,ij,jc,jn,in->ic", mask, causal, dt * x, B, C)
        return output + self.params.D * x


LAYERS = {
    "conv": ConvLayer,
    "gated delta net": partial(LinearAttentionLayer, has_delta_rule=True),
    "mamba-2": partial(LinearAttentionLayer, has_delta_rule=False),
    "mamba-1": SelectiveScanLayer,
}
PUBLISHED = {
    "Qwen3.5-35B-A3B": partial(LAYERS["gated delta net"], sizes=(16, 32, 128, 128)),
    "Nemotron-3-Nano": partial(LAYERS["mamba-2"], sizes=(8, 64, 128, 64)),
    "Nemotron-H-47B": partial(LAYERS["mamba-2"], sizes=(2, 8, 256, 64)),
    "mamba-130m": partial(SelectiveScanLayer, sizes=(256, 16)),
    "LFM2": partial(ConvLayer, width=2048),
}
"""Their heads' sizes. The third and the fourth have fewer heads or channels than the models."""


@dataclasses.dataclass
class Sequence:
    slot: int
    entry: int
    inputs: torch.Tensor
    wanted: torch.Tensor
    prefill_len: int
    position: int = 0
    source: int = layout.NO_ENTRY
    snapshots: dict = dataclasses.field(default_factory=dict)


class Steps:
    """Runs steps of one layer as an engine would, with padding, and collects each row's error."""

    def __init__(self, platform, layer):
        self.platform = platform
        self.layer = layer
        self.checkpoints = integers([-7] * NUM_SLOTS)
        self.errors = []

    def sequence(self, slot, entry, length, prefill_len, seed, **fields):
        inputs = normal(length, self.layer.width, seed=seed, dtype=self.layer.dtype)
        return Sequence(slot, entry, inputs, self.layer.whole(inputs), prefill_len, **fields)

    def mixed(self, *rows):
        """Each row is a sequence and its query length."""
        self._run([(sequence, count, count) for sequence, count in rows], None)

    def decode(self, *rows, query_len=1):
        """Each row is a sequence, its query length, and how many of those tokens are kept."""
        self._run(rows, query_len)

    def _run(self, rows, step_query_len):
        num_rows = len(rows) + 1
        lens = [step_query_len or query_len for _, query_len, _ in rows]
        num_tokens = sum(lens) + (step_query_len or 3)
        # Rejected drafts and padding are NaN, so that any use of them shows.
        x = torch.full((num_tokens, self.layer.width + 16), torch.nan, device=DEVICE)
        x = x.to(self.layer.dtype)[:, 16:]
        orders = integers([[0] * layout.SLOT_FIELDS] * NUM_SLOTS)
        step_rows = []
        for index, (sequence, query_len, num_kept) in enumerate(rows):
            first, position = sum(lens[:index]), sequence.position
            x[first : first + num_kept] = sequence.inputs[position : position + num_kept]
            step_rows.append([sequence.slot, first, query_len, position + query_len])
            unused = layout.MAX_SNAPSHOTS - len(sequence.snapshots)
            positions = [*sequence.snapshots, *[0] * unused]
            entries = [*sequence.snapshots.values(), *[layout.NO_ENTRY] * unused]
            own = [sequence.entry, sequence.source, sequence.prefill_len]
            orders[sequence.slot] = integers(own + positions + entries)

        num_chunks = 0 if step_query_len else layout.max_chunks(num_tokens, num_rows)
        work = StateWork(
            integers([[7] * layout.STATE_ROW_FIELDS] * (1 + num_rows)),
            integers([[7] * layout.STATE_CHUNK_FIELDS] * (1 + num_chunks)),
        )
        padded_rows = integers([*step_rows, [0] * 4])
        self.platform.prepare_states(
            padded_rows, orders, self.checkpoints, self.layer.interval, work
        )
        output = self.layer.run(self.platform, x, work)

        for (sequence, _, num_kept), (_, first, _, _) in zip(rows, step_rows, strict=True):
            wanted = sequence.wanted[sequence.position : sequence.position + num_kept]
            if num_kept:
                error = output[first : first + num_kept] - wanted
                self.errors.append(float(error.norm() / wanted.norm()))
            sequence.position += num_kept
            sequence.source = sequence.entry
