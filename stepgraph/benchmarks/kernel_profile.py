"""Each kernel's time in a decode step, by the piece and the operation that launched it."""

import json
import tempfile
from pathlib import Path

import numpy as np

from stepgraph.benchmarks.floor import decode_step_bytes, memory_bandwidth, state_bytes_by_operation
from stepgraph.benchmarks.trace_events import kernel_times
from stepgraph.compile.dumps.report import Profile
from stepgraph.config import checks
from stepgraph.inputs import PromptType
from stepgraph.kernels.host_math import cdiv
from stepgraph.llm import LLM
from stepgraph.runtime.executors.uniproc import UniprocExecutor
from stepgraph.sampling_params import SamplingParams

_STEPS = 8


def profile_decode(llm: LLM, batch_size: int, context: int) -> tuple[Profile, str]:
    """The engine must run without CUDA graphs. Also returns the profiler's trace."""
    step_bytes = decode_step_bytes(llm, batch_size, context)
    assert isinstance(llm.executor, UniprocExecutor), "the floor has refused others"
    engine = llm.executor.engine
    limits = engine.plan.limits
    checks.integer("the batch size, up to max_num_seqs,", batch_size, 1, limits.max_num_seqs)
    if (states := engine.core.scheduler.states) and batch_size > states.max_running:
        raise ValueError(f"the memory cannot hold the recurrent state of {batch_size} sequences")
    # Decoding rows leave this much of a step to the prompts, at least.
    room = max(1, limits.max_num_batched_tokens - batch_size + 1)
    prefill_steps = cdiv(batch_size * context, room)
    num_tokens = prefill_steps + _STEPS
    longest = limits.max_model_len - num_tokens
    checks.integer("the context, with room to decode in max_model_len,", context, 1, longest)

    ids = np.random.default_rng(0).integers(0, limits.vocab_size, (batch_size, context))
    prompts: list[PromptType] = [{"prompt_token_ids": row} for row in ids.tolist()]
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, detokenize=False)
    llm.generate(prompts, params, use_tqdm=False)  # it loads the kernels
    if engine.core.scheduler.num_preemptions:
        raise ValueError(f"the KV cache cannot hold {batch_size} sequences of {context} tokens")
    with tempfile.TemporaryDirectory(prefix="stepgraph-") as folder:
        path = Path(folder, "trace.json")
        engine.controls.start_profile(record_shapes=True)
        try:
            llm.generate(prompts, params, use_tqdm=False)
        finally:
            engine.controls.end_profile(str(path))
        trace = path.read_text()

    bandwidth = memory_bandwidth(engine.plan.device)
    steps = slice(prefill_steps, prefill_steps + _STEPS)
    events = json.loads(trace)["traceEvents"]
    state_bytes = state_bytes_by_operation(llm, batch_size)
    profile = Profile(
        batch_size=batch_size,
        context=context,
        bytes_per_second=bandwidth,
        floor_microseconds=sum(step_bytes) / bandwidth * 1e6,
        kernels=kernel_times(events, steps, step_bytes.kv_cache, bandwidth, state_bytes),
    )
    return profile, trace
