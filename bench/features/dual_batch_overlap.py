"""Dual-batch overlap in a GPU trace, on one GPU, with a timed copy standing in for the link.

python -m bench.features.dual_batch_overlap qwen3-30b-a3b-16l --traces /tmp/traces

The engine is one replica of several: it holds a rank's share of the experts, and gets as many
(token, expert) pairs as it sends. Each dispatch and combine copies its rows to the host over PCIe,
which is about as fast as a link between hosts. The traces open in Perfetto.
"""

import argparse
import contextlib
import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from bench.harness.checkpoints import shape_names
from bench.harness.dummy import dummy_llm
from stepgraph import LLM, SamplingParams
from stepgraph.config.parallel import ParallelArguments
from stepgraph.kernels.moe.expert_parallel import Dispatched, ExpertExchange
from stepgraph.kernels.moe.routed_tokens import RoutedTokens
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.distributed import exchange
from stepgraph.runtime.distributed.topology import Topology

SPLITS: dict[str, dict[str, Any]] = {
    "none": {},
    "forward": {"enable_dbo": True},
    "experts": {"enable_dbo": True, "enable_prompt_embeds": True},  # which rules the former out
}
PROMPT_LENGTH = 512
DECODE_STEPS = 20


class TimedLink(ExpertExchange):
    """Sends one row for each token each way, as a rank on one of two hosts does."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        size = self.limits.max_tokens * self.limits.row_bytes
        self._far_end = torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def dispatch(self, tokens: RoutedTokens, num_local_experts: int, half: int) -> Dispatched:
        self._send(tokens.x)
        return super().dispatch(tokens, num_local_experts, half)

    def combine(self, results: Tensor, dispatched: Dispatched) -> Tensor:
        self._send(results)
        return super().combine(results, dispatched)

    def _send(self, rows: Tensor) -> None:
        self._far_end[: rows.nbytes].copy_(rows.view(torch.uint8).flatten(), non_blocking=True)


@contextlib.contextmanager
def as_a_replica() -> Iterator[None]:
    """Engines that are built inside it exchange tokens in a group of one, over a `TimedLink`."""
    alone: Any = types.SimpleNamespace(
        size=1, index=0, all_reduce_max=list, all_gather_object=lambda value: [value]
    )
    with (
        mock.patch.object(ParallelArguments, "replicas_share_experts", True),
        mock.patch.object(phases, "join_ranks", lambda config: Topology(lockstep_group=alone)),
        mock.patch.object(exchange, "ExpertExchange", TimedLink),
    ):
        yield


def trace_job(llm: LLM, num_prompts: int, length: int, num_steps: int, path: Path) -> None:
    prompts = np.random.default_rng(0).integers(1000, size=(num_prompts, length)).tolist()
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    params = SamplingParams(temperature=0, max_tokens=num_steps, ignore_eos=True)
    for _ in range(3):
        llm.generate(requests, params, use_tqdm=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        llm.generate(requests, params, use_tqdm=False)
    profile.export_chrome_trace(str(path))


def busy(events: list[dict[str, Any]], times: np.ndarray) -> np.ndarray:
    """Whether any of the events runs at each of `times`."""
    starts = np.sort([event["ts"] for event in events])
    ends = np.sort([event["ts"] + event["dur"] for event in events])
    return starts.searchsorted(times, "right") > ends.searchsorted(times, "right")


def read_trace(path: Path, num_steps: int) -> dict[str, float]:
    """Milliseconds a step, from the first kernel to the last."""
    events = json.loads(path.read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    to_host = [x for x in events if x.get("cat") == "gpu_memcpy" and "DtoH" in x["name"]]
    size = max(event["args"]["bytes"] for event in to_host)
    link = [event for event in to_host if event["args"]["bytes"] > size // 4]  # not the tokens
    start = min(event["ts"] for event in kernels)
    microseconds = np.arange(start, max(event["ts"] + event["dur"] for event in kernels))
    is_sending = busy(link, microseconds)
    figures = {
        "step ms": len(microseconds),
        "link ms": is_sending.sum(),
        "overlapped ms": (is_sending & busy(kernels, microseconds)).sum(),
    }
    speed = sum(x["args"]["bytes"] for x in link) / sum(x["dur"] for x in link) / 1e3
    per_step = {name: round(float(x) / num_steps / 1e3, 2) for name, x in figures.items()}
    return per_step | {"link GB/s": round(speed, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--traces", type=Path, required=True, help="the folder for the traces")
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--prefill-tokens", type=int, nargs="*", default=[512, 8192])
    parser.add_argument("--decode-tokens", type=int, nargs="*", default=[32, 256])
    parser.add_argument(
        "--options",
        type=json.loads,
        default={"hf_overrides": {"num_experts": 16}},
        help="JSON arguments of LLM, which should leave a rank's share of the experts",
    )
    args = parser.parse_args()
    args.traces.mkdir(parents=True, exist_ok=True)
    jobs = {
        f"prefill-{x}": (max(1, x // PROMPT_LENGTH), min(x, PROMPT_LENGTH), 1)
        for x in args.prefill_tokens
    }
    jobs |= {f"decode-{x}": (x, 1, DECODE_STEPS) for x in args.decode_tokens}
    options = {
        "max_num_batched_tokens": max(args.prefill_tokens + args.decode_tokens),
        "enable_prefix_caching": False,
    }
    for split in args.splits:
        with as_a_replica(), dummy_llm(args.shape, **options | SPLITS[split] | args.options) as llm:
            for job, (num_prompts, length, num_steps) in jobs.items():
                path = args.traces / f"{job}-{split}.json"
                trace_job(llm, num_prompts, length, num_steps, path)
                print(json.dumps({"job": job, "split": split} | read_trace(path, num_steps)))


if __name__ == "__main__":
    main()
