"""The TFLOP/s of causal prefill attention alone, over shuffled blocks, as a Markdown table.

python -m bench.tuning.prefill_attention
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import triton.testing

from stepgraph.kernels import batch as layout
from stepgraph.kernels.attention import prefill
from stepgraph.kernels.attention.hopper import prefill as hopper
from stepgraph.kernels.attention.shared_prefix import NO_PREFIX_PARTIALS
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.step import inputs

HEADS = ((32, 8, 64), (32, 8, 128), (16, 8, 256))
"""Query heads, KV heads and head_dim."""
ROWS = ((1, 0, 256), (16, 0, 256), (1, 0, 2000), (1, 0, 8192), (1, 0, 16384), (1, 28000, 4096))
"""How many rows, and each one's cached and new tokens."""
_BLOCK_SIZE = 16

_zeros = partial(torch.zeros, dtype=torch.int32, device="cuda")
_normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def make_batch(
    num_rows: int, num_cached: int, num_new: int, num_kv_heads: int, head_dim: int
) -> layout.Batch:
    num_tokens = num_rows * num_new
    length = num_cached + num_new
    num_blocks = num_rows * cdiv(length, _BLOCK_SIZE)
    batch = layout.Batch(
        positions=_zeros(num_tokens),
        owners=_zeros(num_tokens),
        rows=_zeros(num_rows, layout.ROW_FIELDS),
        block_tables=(torch.randperm(num_blocks, device="cuda").int().view(num_rows, -1),),
        decode_work=_zeros(2 + num_rows, layout.DECODE_FIELDS + num_kv_heads),
        prefill_work=_zeros(1 + num_tokens, layout.PREFILL_FIELDS),
        caches=(_normal(num_blocks, 2, num_kv_heads, _BLOCK_SIZE, head_dim),),
        platform="triton",
        attention_backend="paged",
    )
    entries = [(num_rows, 0), *((slot, num_new) for slot in range(num_rows))]
    schedule = torch.tensor(entries, dtype=torch.int32, device="cuda")
    state = layout.SlotState(
        _zeros(num_rows, length), _zeros(num_rows) + length, _zeros(num_rows) + num_cached
    )
    samples = layout.SampleRows(_zeros(num_rows), _zeros(num_rows))
    inputs.prepare_inputs(schedule, state, _zeros(num_tokens), batch, samples, _zeros(num_rows))
    return batch


def tflops(
    kernel: Callable[..., None], heads: tuple[int, int, int], rows: tuple[int, int, int], ms: int
) -> float:
    """Only the pairs of a query and a key that the causal mask leaves are counted."""
    num_heads, num_kv_heads, head_dim = heads
    num_rows, num_cached, num_new = rows
    batch = make_batch(*rows, num_kv_heads, head_dim)
    query = _normal(num_rows * num_new, num_heads, head_dim)
    scoring = layout.ScoreParams(head_dim**-0.5)
    arguments = (query, *batch.caches, batch, scoring, torch.empty_like(query), NO_PREFIX_PARTIALS)
    num_pairs = num_rows * num_new * (num_cached + (num_new + 1) / 2)
    flops = 4 * num_pairs * num_heads * head_dim
    repeat_ms = ms if flops > 1e11 else 1  # a short launch would make a graph of thousands
    launch = partial(kernel, *arguments)
    return flops / triton.testing.do_bench_cudagraph(launch, repeat_ms, return_mode="median") / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ms", type=int, default=15, help="the length of each of ten timed runs")
    args = parser.parse_args()
    print("Each cell is Hopper's kernel, and in brackets the portable one.\n")
    print("| Rows | Cached | New |", *(f"head_dim {heads[2]} |" for heads in HEADS))
    print("|--:" * (3 + len(HEADS)) + "|")
    for rows in ROWS:
        cells = [f"{count:,}" for count in rows]
        for heads in HEADS:
            fast = tflops(hopper.prefill_attention, heads, rows, args.ms)
            portable = tflops(prefill.prefill_attention, heads, rows, args.ms)
            cells.append(f"{fast:.0f} ({portable:.0f})")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
