"""Replicas that exchange tokens, in whole steps or in halves, give one process's results."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch

from stepgraph.runtime.assembly import phases
from stepgraph.runtime.builder import Wiring
from stepgraph.runtime.distributed.hosts import groups_across_hosts
from tests.checkpoints import QUANTIZED_CHECKPOINTS
from tests.engines import DEVICE, prompts_of, run, run_python, sampled, small_llm, tokens_of
from tests.runtime.distributed.exchanges import launch
from tests.runtime.distributed.ranks import DBO, EXPERTS, STAGES, TENSORS, check, torchrun
from tests.runtime.distributed.test_launched import COMPILED, in_parts
from tests.runtime.distributed.test_workers import split_llm
from tests.runtime.lora.adapters import save_adapter

FOUR = EXPERTS | {"data_parallel_size": 4}
EXPERTS_IN_HALVES = DBO | {"two_forwards": False}
FORWARD_IN_HALVES = DBO | COMPILED | {"two_forwards": True}


@pytest.fixture
def skewed(checkpoint, tmp_path):
    """Every token chooses the last three experts, which one rank holds."""
    folder = shutil.copytree(checkpoint("deepseek-v3"), tmp_path / "skewed")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    biases = [x for name, x in tensors.items() if name.endswith("e_score_correction_bias")]
    assert biases
    for bias in biases:
        bias[-3:] += 10
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("hosts", "members", "expected"),
    [
        ("aaaa", [[0, 1, 2, 3]], [[0], [1], [2], [3]]),
        ("aabb", [[0, 1, 2, 3]], [[0, 2], [1, 3]]),
        ("aaaabb", [[0, 1, 2, 3, 4, 5]], [[0, 2, 4], [1, 3, 5]]),
        ("aaab", [[0, 1, 2, 3]], [[0, 1, 2, 3]]),
        ("aaaabbbb", [[0, 2, 4, 6], [1, 3, 5, 7]], [[0, 4], [2, 6], [1, 5], [3, 7]]),
    ],
)
def test_ranks_are_grouped_by_their_place_in_a_host(hosts, members, expected):
    gpus = [f"{host}{rank}" for rank, host in enumerate(hosts)]
    reachable = [{gpu for gpu in gpus if gpu[0] == host} for host in hosts]
    assert groups_across_hosts(np.array(members), gpus, reachable).tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enable_dbo": True}, "enable_dbo .* needs enable_expert_parallel"),
        (DBO | TENSORS | {"enable_expert_parallel": True}, "data_parallel_size above 1"),
        (EXPERTS | DBO | {"dbo_decode_token_threshold": -1}, "dbo_decode_token_threshold"),
        (EXPERTS | {"dbo_prefill_token_threshold": 64}, "threshold needs enable_dbo"),
        (EXPERTS | {"all2all_backend": "ring"}, "all2all_backend"),
        ({"all2all_backend": "allgather_reducescatter"}, "all2all_backend .* needs enable_expert"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_is_opened(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        small_llm(tmp_path, **arguments)


def test_buffers_that_leave_the_weights_no_room_are_refused_before_any_is_read(tiny, monkeypatch):
    monkeypatch.setattr(phases, "Wiring", lambda: Wiring(step_buffer_bytes={"inboxes": 2**45}))
    monkeypatch.delattr(phases, "stored_tensors")
    with pytest.raises(ValueError, match=r"inboxes take 32768.00 GiB.*max_num_batched_tokens"):
        small_llm(tiny)


@pytest.mark.slow
def test_a_stage_without_buffers_starts_beside_one_with_them(tiny):
    """On GPUs that is so if a stage has no experts."""
    assert torchrun(2, __name__, str(tiny)).count("agrees") == 2


@pytest.mark.slow
@in_parts
def test_two_replicas(checkpoint, skewed, part):
    sparse = checkpoint("granitemoe")
    weight_only = EXPERTS | {"quantize_activations": False}
    cases = [
        (skewed, EXPERTS),
        (sparse, EXPERTS | EXPERTS_IN_HALVES | {"all2all_backend": "allgather_reducescatter"}),
        (checkpoint("qwen3.5-moe"), EXPERTS | EXPERTS_IN_HALVES),
        (QUANTIZED_CHECKPOINTS / "awq-moe", weight_only | EXPERTS_IN_HALVES),
        (QUANTIZED_CHECKPOINTS / "ct-fp8-moe", EXPERTS | {"median_error": 0.1}),
        None,
    ]
    launch(2, *cases[part])


@pytest.mark.slow
@in_parts
def test_four_ranks(checkpoint, skewed, part):
    sparse = checkpoint("granitemoe")
    cases = [
        (skewed, FOUR | EXPERTS_IN_HALVES),
        (sparse, FOUR | {"hosts": 2}),
        # On a GPU, the shards' all-reduce breaks the graph while an exchange is under way.
        (
            sparse,
            EXPERTS | TENSORS | (FORWARD_IN_HALVES if DEVICE == "cuda" else EXPERTS_IN_HALVES),
        ),
        (sparse, EXPERTS | STAGES | EXPERTS_IN_HALVES),
        None,
    ]
    launch(4, *cases[part])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "deepseek-v3",
            {"enable_eplb": True, "eplb_config": {"window_size": 4, "step_interval": 4}},
        ),
        ("qwen2-moe", {"num_gpu_blocks_override": 15}),
    ],
    ids=["latents, with load balancing", "a sliding window"],
)
def test_the_whole_forward_in_halves(checkpoint, name, options):
    launch(2, (checkpoint(name), EXPERTS | FORWARD_IN_HALVES | options))


@pytest.mark.slow
def test_workers_in_halves_with_prefix_hits_adapters_and_sleep(checkpoint, tmp_path, capsys):
    """The later prompts hit blocks that the first half of their own step computes."""
    folder = checkpoint("granitemoe")
    adapter = save_adapter(folder, tmp_path / "adapter", r=4, target_modules=["q_proj", "o_proj"])
    (prefix,) = prompts_of(34)
    prompts = [{"prompt_token_ids": [*prefix["prompt_token_ids"], x]} for x in range(2, 8)]
    params = sampled(6, n=2, seed=3, logprobs=1)
    options = {"enable_lora": True, "enable_sleep_mode": True}
    with (
        small_llm(folder, **options) as whole,
        split_llm(folder, EXPERTS | DBO | COMPILED | options) as split,
    ):
        split.explain()
        assert re.search(r"the halves run +the whole forward", capsys.readouterr().out)
        for lora in (None, adapter):
            expected = run(whole, prompts, params, lora_request=lora)
            outputs = run(split, prompts, params, lora_request=lora)
            assert tokens_of(outputs) == tokens_of(expected)
            assert sum(output.num_cached_tokens == 32 for output in outputs) == 4
            split.sleep(1), split.wake_up()


@pytest.mark.gpu
def test_nccl_runs_on_the_second_stream_of_a_graph_in_a_group_of_one(checkpoint, tmp_path):
    code = """
        import os, sys, datetime, numpy as np, torch.distributed as dist
        from stepgraph.config.parallel import ParallelArguments
        from stepgraph.runtime.assembly import phases
        from stepgraph.runtime.distributed import topology
        from tests.engines import *
        from tests.runtime.distributed.ranks import DBO, assert_same, job

        with small_llm(sys.argv[1], skip_tokenizer_init=True) as whole:
            expected = run(whole, *job())
        topology._MIN_GROUP_SIZE = 1
        dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 1), rank=0, world_size=1)
        alone = topology._make_groups(np.zeros((1, 1), int), datetime.timedelta(minutes=1), ["gpu"])
        assert dist.get_backend(alone.process_groups.nccl) == "nccl"
        ParallelArguments.replicas_share_experts = True
        joined = topology.Topology(lockstep_group=alone, cross_host_group=alone)
        phases.join_ranks = lambda config: joined
        llm = small_llm(sys.argv[1], compilation_config=3, skip_tokenizer_init=True, **DBO)
        assert_same(run(llm, *job()), expected)
        assert {x.num_segments for key, x in graphs_of(llm).items() if key.split} == {1}
        os._exit(0)
    """
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    run_python(code, checkpoint("granitemoe"), tmp_path / "ranks", **loopback)


if __name__ == "__main__":
    buffers = {"inboxes": 1} if os.environ["RANK"] == "1" else {}
    phases.Wiring = lambda: Wiring(step_buffer_bytes=dict(buffers))
    check(sys.argv[1], **STAGES)
    print("agrees")
