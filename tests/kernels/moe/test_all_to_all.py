"""The all-to-all's kernels, with all peers in one process."""

import time
import types

import pytest
import torch

from stepgraph.kernels import peer_memory
from stepgraph.kernels.cuda_driver import call_driver
from stepgraph.kernels.moe.all_to_all import PeerAllToAll
from stepgraph.kernels.moe.exchange_buffers import BufferLayout, ExchangeLimits
from stepgraph.kernels.moe.routed_tokens import PeerExperts, RoutedTokens
from stepgraph.kernels.peer_memory import OFFSET_UNIT, barrier
from tests.engines import DEVICE
from tests.marks import slow

NUM_PEERS, MAX_TOKENS, HIDDEN, TOP_K = 3, 5, 24, 3
EXPERTS = PeerExperts(first=4, stride=8, num_local=4)  # the second of two tensor shards
UNTOUCHED = 0xAB


def offsets_from(own, buffers):
    distances = [(x.data_ptr() - own.data_ptr()) // OFFSET_UNIT.value for x in buffers]
    return torch.tensor(distances, device=DEVICE)


def make_peers():
    """They have no barrier, so all must send before any reads."""
    layout = BufferLayout(ExchangeLimits(MAX_TOKENS, 2 * HIDDEN, TOP_K), NUM_PEERS)
    memory = torch.full((NUM_PEERS, layout.num_bytes), UNTOUCHED, dtype=torch.uint8, device=DEVICE)
    peers = []
    for index, data in enumerate(memory):
        offsets = offsets_from(data, memory)
        own = types.SimpleNamespace(data=data, offsets=offsets, barrier=lambda: None)
        peers.append(PeerAllToAll(own, layout, index))
    return peers, memory


def random_tokens(num_tokens, choices, seed):
    generator = torch.Generator().manual_seed(seed)
    picks = torch.rand(num_tokens, len(choices), generator=generator).topk(TOP_K).indices
    x = torch.randint(1, 99, (num_tokens, HIDDEN), generator=generator).half()
    weights = torch.randint(1, 4, (num_tokens, TOP_K), generator=generator).float()
    ids = torch.tensor(choices, dtype=torch.int32)[picks]
    return RoutedTokens(*(tensor.to(DEVICE) for tensor in (x, ids, weights)))


def scale_by_expert(tokens, first):
    """Expert e multiplies by e + 1."""
    factors = (tokens.topk_ids + first + 1) * tokens.topk_weights * (tokens.topk_ids >= 0)
    return (tokens.x * factors.sum(1, keepdim=True) / 64).half()


def dispatch(peers, tokens, half):
    return [peer.dispatch(own, EXPERTS, half) for peer, own in zip(peers, tokens, strict=True)]


def assert_combines(peers, tokens, received, half):
    for is_sent in (False, True):
        for index, (peer, own, inbox) in enumerate(zip(peers, tokens, received, strict=True)):
            results = scale_by_expert(inbox, EXPERTS.first + index * EXPERTS.stride)
            output = peer.combine(results, inbox.topk_ids, own.topk_ids, EXPERTS, half)
            if is_sent:
                of_this_shard = own.topk_ids.masked_fill(own.topk_ids % 8 < 4, -1)
                expected = scale_by_expert(own._replace(topk_ids=of_this_shard), 0)
                torch.testing.assert_close(output, expected, atol=0.1, rtol=2e-3)


@pytest.mark.parametrize("choices", [[*range(-1, 24)], slow([12, 13, 15])], ids=["any", "one rank"])
def test_only_the_rows_that_a_peer_needs_are_written(choices):
    peers, memory = make_peers()
    tokens = [random_tokens(MAX_TOKENS, choices, seed) for seed in range(NUM_PEERS)]
    tokens[1].topk_ids[1:] = -1  # padding
    assert_combines(peers, tokens, dispatch(peers, tokens, 0), 0)

    rows = [row for own in tokens for row in own.topk_ids.tolist()]
    num_sent = sum(len({x // 8 for x in row if x >= 0 and x % 8 >= 4}) for row in rows)
    assert 0 < num_sent < len(rows) * NUM_PEERS / 2
    written = 2 * (memory.view(torch.int16) != memory.new_full((2,), UNTOUCHED).view(torch.int16))
    assert written.sum() == 2 * num_sent * 2 * HIDDEN + len(rows) * NUM_PEERS * TOP_K * 8


@pytest.mark.slow
def test_the_halves_of_the_largest_step_have_buffers_of_their_own():
    peers, _ = make_peers()
    first = [random_tokens(3, [4, 12, 20], seed) for seed in range(NUM_PEERS)]
    second = [random_tokens(2, [5, 13, 21], seed + 9) for seed in range(NUM_PEERS)]
    received = dispatch(peers, first, 0), dispatch(peers, second, 1)
    assert_combines(peers, first, received[0], 0)
    assert_combines(peers, second, received[1], 1)


def test_a_barrier_raises_its_flag_at_every_peer():
    flags = torch.zeros((3, 4), dtype=torch.int64, device=DEVICE)
    flags[1, :3] = torch.tensor([2**40 + 2, 2**40, 2**40 + 1])  # both peers are there already
    barrier(flags[1], offsets_from(flags[1], flags), flags.new_zeros(1).int(), 1, 10**9)
    assert flags[:, 1].tolist() == [2**40 + 1] * 3


@pytest.mark.gpu
def test_a_barrier_waits_for_a_peer_until_it_is_aborted():
    flags = torch.zeros((2, 2), dtype=torch.int64, device=DEVICE)
    aborted = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    barrier(flags[0], offsets_from(flags[0], flags), aborted, 0, 60 * 10**9)
    passed = torch.cuda.current_stream().record_event()
    time.sleep(0.1)
    assert not passed.query()
    aborted[0] = 1
    passed.synchronize()


@pytest.mark.gpu
def test_a_buffer_is_freed_if_a_peer_dies_before_it_is_mapped(monkeypatch):
    def all_gather_object(handle):
        raise RuntimeError("Connection closed by peer")

    def call_and_record(name, *arguments):
        calls.append(name)
        return call_driver(name, *arguments)

    calls = []
    monkeypatch.setattr(peer_memory, "call_driver", call_and_record)
    group = types.SimpleNamespace(all_gather_object=all_gather_object)
    peers = types.SimpleNamespace(group=group, size=2)
    aborted = torch.zeros(1, dtype=torch.int32).pin_memory()
    with pytest.raises(RuntimeError, match="closed by peer"):
        peer_memory.PeerMemory(peers, 1024, torch.device("cuda", 0), 1.0, aborted)
    assert calls == ["cuMemAlloc", "cuIpcGetMemHandle", "cuMemFree"]
