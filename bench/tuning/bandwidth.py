"""How fast decode attention reads the cache, beside a plain copy on the same GPU.

python -m bench.tuning.bandwidth qwen3-0.6b

With MLA, the time includes the cache write and both up-projections.
"""

import argparse
import math
import random
import timeit
from collections.abc import Callable
from functools import partial

import torch

from bench.harness.checkpoints import shape_config, shape_names
from bench.tuning.layer_chain import LayerChain
from bench.tuning.moe_chain import MoEChain
from stepgraph.benchmarks.step_parts import LAUNCHES, captured


def terabytes_per_second(work: Callable[[], object], size: int) -> float:
    seconds = min(timeit.repeat(captured(work), number=1, repeat=5))
    return size * LAUNCHES / seconds / 1e12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--heads", type=int, help="query heads, in place of the shape's")
    args = parser.parse_args()
    config = shape_config(args.shape)
    config["num_attention_heads"] = args.heads or config["num_attention_heads"]
    chain = (MoEChain if config.get("kv_lora_rank") else LayerChain)(config, layers=2)
    rng = random.Random(0)
    source, target = torch.zeros((2, 2**28), dtype=torch.int32, device="cuda")
    # In a graph, `copy_` goes to the copy engine, which is slower than a kernel.
    copy = terabytes_per_second(partial(torch.neg, source, out=target), 2 * source.nbytes)
    print(f"a copy, reads and writes: {copy:.2f} TB/s")
    for batch in (64, 256, 1024):
        contexts = sorted((rng.randint(200, 2000) for _ in range(batch)), reverse=True)
        chain.prepare([(context - 1, 1) for context in contexts])
        size = len(chain.layers) * sum(contexts) * math.prod(chain.cached_shape) * 2
        speed = terabytes_per_second(chain.attend_only, size)
        print(f"{batch} rows of 200 to 2,000 tokens: {speed:.2f} TB/s, {speed / copy:.0%}")


if __name__ == "__main__":
    main()
