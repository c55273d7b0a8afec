"""The process that `startup.py` times. It imports no more than a user's program would."""

import json
import pickle
import sys
import time
from pathlib import Path

import stepgraph


def main() -> None:
    config, code, prompt, lora = pickle.load(sys.stdin.buffer)
    code.register()
    with stepgraph.LLM(**vars(config)) as llm:
        if llm.executor.info.generates:
            # The second token comes from a decode step, which has its own kernels and graph.
            params = stepgraph.SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
            llm.generate(prompt, params, use_tqdm=False, lora_request=lora)
        else:
            task, *_ = llm.get_supported_tasks()
            llm.encode(prompt, pooling_task=task, use_tqdm=False, lora_request=lora)
        first_output = time.time()
        llm.warmup()
        ready = time.time()
    Path(sys.argv[1]).write_text(json.dumps([first_output, ready]))


if __name__ == "__main__":
    main()
