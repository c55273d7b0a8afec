"""Decode steps and first tokens over batch sizes and contexts, to show that there is no cliff.

python -m bench.comparisons.sweep stepgraph llama-3.2-1b
"""

import argparse
import importlib
import json

from bench.harness.checkpoints import random_checkpoint, shape_names
from bench.harness.workloads import GREEDY, Timer

DECODES = [(batch, 128) for batch in (1, 2, 4, 16, 32, 64, 96, 128, 256, 320, 512)]
DECODES += [(1, 2048), (1, 8192), (1, 32768), (16, 2048), (4, 16384)]
PROMPTS = (128, 512, 2048, 8192, 32768)
_STEPS = 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["stepgraph", "vllm"])
    parser.add_argument("shape", choices=shape_names())
    args = parser.parse_args()
    engine = importlib.import_module(args.engine)
    folder = str(random_checkpoint(args.shape))
    llm = engine.LLM(model=folder, skip_tokenizer_init=True, max_model_len=33024)
    if args.engine == "stepgraph":
        llm.warmup()
    timer = Timer(llm, engine.SamplingParams)
    figures = {}
    for length in PROMPTS:
        figures[f"first token {length}"] = 1e3 * timer.typical([(length, 1)], **GREEDY)
    for batch, context in DECODES:
        figures[f"step {batch}x{context}"] = timer.step_ms(
            batch, context, steps=_STEPS, repeats=1, **GREEDY
        )
    milliseconds = {name: round(value, 3) for name, value in figures.items()}
    print(json.dumps({"engine": args.engine, "model": args.shape, "ms": milliseconds}))


if __name__ == "__main__":
    main()
