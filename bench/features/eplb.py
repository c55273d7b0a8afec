"""How evenly a real MoE model's prefill spreads over ranks, before and after its experts move.

python -m bench.features.eplb ibm-granite/granite-3.1-1b-a400m-instruct --ranks 4 --redundant 4

Each window has text that no earlier one had. The ranks may be on the CPU, since nothing is timed.
"""

import argparse
from pydoc_data.topics import topics

from stepgraph import LLM, SamplingParams

_STEPS_PER_WINDOW = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--redundant", type=int, default=0)
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="of a rank in a step")
    args = parser.parse_args()
    eplb_config = {
        "window_size": _STEPS_PER_WINDOW,
        "step_interval": _STEPS_PER_WINDOW,
        "num_redundant_experts": args.redundant,
        "use_async": False,
    }
    with LLM(
        args.model,
        data_parallel_size=args.ranks,
        enable_expert_parallel=True,
        enable_eplb=True,
        eplb_config=eplb_config,
        max_model_len=args.tokens + 1,
        max_num_batched_tokens=args.tokens,
        max_num_seqs=_STEPS_PER_WINDOW,
        enable_prefix_caching=False,
        enforce_eager=True,
    ) as llm:
        texts = (llm.get_tokenizer().encode(text) for text in topics.values())
        prompts = [{"prompt_token_ids": x[: args.tokens]} for x in texts if len(x) >= args.tokens]
        size = _STEPS_PER_WINDOW * args.ranks
        if len(prompts) <= args.windows * size:
            parser.error(f"the text is enough for only {(len(prompts) - 1) // size} windows")
        # A window is read before the step after it, so the last call is one step more.
        calls = [prompts[x * size : (x + 1) * size] for x in range(args.windows)] + [prompts[-1:]]
        for call in calls:
            llm.generate(call, SamplingParams(max_tokens=1), use_tqdm=False)
            figures = {
                metric.name.removeprefix("stepgraph:eplb_"): round(vars(metric)["value"], 3)
                for metric in llm.get_metrics()
                if metric.name.startswith("stepgraph:eplb_")
            }
            if figures["windows"]:
                print(figures, flush=True)


if __name__ == "__main__":
    main()
