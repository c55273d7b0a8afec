"""Recurrent state and KV blocks share one budget, on a GPU's own memory or on the host's."""

import re
from types import SimpleNamespace

import pytest
import torch

from stepgraph import LLM
from stepgraph.runtime.cache.recurrent import RecurrentStateManager
from stepgraph.runtime.runner import memory_budget
from stepgraph.runtime.runner.cache_size import RECURRENT_STATE, count_blocks, count_state_entries
from stepgraph.runtime.runner.memory_budget import MemoryBudget, device_memory, host_memory
from tests.checkpoints import edit_config, logprob_errors, save_checkpoint
from tests.engines import engine_of, greedy, prompts_of, run, run_ahead, sampled, small_llm
from tests.marks import slow

MIB = 2**20


def cache_bytes(llm):
    cache = engine_of(llm).cache
    return sum(tensor.nbytes for tensor in (*cache.tensors, *cache.states.tensors))


def least_bytes(folder):
    with pytest.raises(ValueError, match=r"at least .*: 2 recurrent states") as refusal:
        small_llm(folder, kv_cache_memory_bytes=1000)
    return int(re.search(r"at least (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize(("name", "spare_bytes"), [("granite-h-dense", 30_000), slow("mamba", 0)])
def test_few_states_limit_the_running_sequences_and_all_finish(checkpoint, name, spare_bytes):
    folder = checkpoint(name)
    size = least_bytes(folder) + spare_bytes
    with small_llm(folder, kv_cache_memory_bytes=size) as llm:
        assert 0.9 * size < cache_bytes(llm) <= size
        assert engine_of(llm).core.scheduler.states.max_running < 8
        run_ahead(llm)
        prompts = prompts_of(82) * 2 + prompts_of(5, 9, 3, 7, 2, 4, 6)
        outputs = run(llm, prompts, [sampled(4, n=2, logprobs=1)] + [greedy(4, logprobs=1)] * 8)
    assert all(len(x.token_ids) == 4 for output in outputs for x in output.outputs)
    assert max(logprob_errors(folder, output).max() for output in outputs) < 2e-3


def cache_of(entry_bytes, block_bytes, max_num_seqs=8):
    limits = SimpleNamespace(max_num_seqs=max_num_seqs, max_model_len=64, block_size=16)
    return SimpleNamespace(
        states=SimpleNamespace(entry_bytes=entry_bytes),
        block_bytes=block_bytes,
        config=SimpleNamespace(limits=limits, peak_blocks=lambda _: 4),
    )


def config_of(size, enable_prefix_caching=True):
    return SimpleNamespace(
        kv_cache_memory_bytes=size,
        num_gpu_blocks_override=None,
        enable_prefix_caching=enable_prefix_caching,
    )


@pytest.mark.parametrize(("size", "entries"), [(4000, 20), (8000, 32), (40_000, 100), (MIB, 320)])
def test_snapshots_get_more_entries_where_memory_is_plentiful(size, entries):
    budget = MemoryBudget(torch.device("cpu"), MIB, MIB)
    assert count_state_entries(budget, config_of(size), cache_of(100, 100)) == entries


def test_without_prefix_caching_the_entries_are_only_enough_for_all_to_run():
    budget = MemoryBudget(torch.device("cpu"), MIB, MIB)
    for max_num_seqs in range(1, 300):
        cache = cache_of(100, 100, max_num_seqs)
        entries = count_state_entries(budget, config_of(MIB, enable_prefix_caching=False), cache)
        assert entries <= 1.15 * max_num_seqs + 1
        assert RecurrentStateManager(cache.config.limits, entries).max_running == max_num_seqs


@pytest.mark.parametrize(("entry_bytes", "block_bytes"), [(1000, 30), (30, 1000), (100, 100)])
def test_no_size_of_budget_is_exceeded(entry_bytes, block_bytes):
    cache = cache_of(entry_bytes, block_bytes)
    for size in range(2 * entry_bytes + block_bytes, 5000, 7):
        for requested in (size, None):
            config = config_of(requested)
            budget = MemoryBudget(torch.device("cpu"), MIB, MIB if requested else size)
            state_bytes = count_state_entries(budget, config, cache) * entry_bytes
            budget.usage[RECURRENT_STATE] = state_bytes
            assert state_bytes + count_blocks(budget, config, cache) * block_bytes <= size


@pytest.mark.slow
def test_the_blocks_of_a_model_without_attention_are_bounded(tmp_path):
    """They take no device memory, so nothing else limits the host's lists."""
    folder = edit_config(save_checkpoint("mamba", tmp_path), without=["max_position_embeddings"])
    with LLM(folder, dtype="float32", enforce_eager=True) as llm:
        assert llm.max_model_len == 2**17
        assert engine_of(llm).core.scheduler.pool.num_blocks <= 2**20
        assert len(run(llm, prompts_of(5), greedy(3))[0].outputs[0].token_ids) == 3


@pytest.fixture
def integrated_gpu(tmp_path, monkeypatch):
    """The host has 600 MiB available, and CUDA counts only 10 as free. Returns its cgroup."""
    (tmp_path / "meminfo").write_text(
        f"MemFree: {10 * 1024} kB\nMemAvailable: {600 * 1024} kB\nHugePages_Total: 0\n"
    )
    monkeypatch.setattr(memory_budget, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(memory_budget, "_CGROUP", tmp_path)
    properties = SimpleNamespace(is_integrated=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * MIB, 900 * MIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    return tmp_path


def test_an_integrated_gpu_has_what_the_host_has_available(integrated_gpu):
    gpu = torch.device("cuda", 0)
    assert device_memory(gpu) == (600 * MIB, host_memory())
    (integrated_gpu / "memory.max").write_text("max\n")
    assert MemoryBudget.open(gpu, None).total == 540 * MIB
    with pytest.raises(ValueError, match=r"has 0\.59 GiB free"):
        MemoryBudget.open(gpu, 0.99)
    torch.cuda.get_device_properties(gpu).is_integrated = 0
    assert device_memory(gpu) == (10 * MIB, 900 * MIB)


@pytest.mark.parametrize(("limit", "available"), [(500, 150), (1000, 600), (300, 0)])
def test_a_containers_limit_counts_without_its_page_cache(integrated_gpu, limit, available):
    (integrated_gpu / "memory.max").write_text(f"{limit * MIB}\n")
    (integrated_gpu / "memory.current").write_text(f"{380 * MIB}\n")
    (integrated_gpu / "memory.stat").write_text(
        f"anon {350 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}\n"
    )
    assert device_memory(torch.device("cuda", 0)) == (available * MIB, limit * MIB)
