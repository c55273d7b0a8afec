"""The hyper-connections' kernels against their reference."""

import pytest
import torch

from stepgraph.kernels.hyper_connections import tiles
from stepgraph.kernels.hyper_connections.reference import StreamRead, StreamWrite
from tests.engines import DEVICE
from tests.kernels.steps import DTYPES, TOLERANCE, floats, kernels, normal, references

pytestmark = pytest.mark.slow


def make_read(num_streams, hidden_size, dtype, is_head=False):
    num_logits = num_streams if is_head else (2 + num_streams) * num_streams
    num_inputs = num_streams * hidden_size
    return StreamRead(
        fn=normal(num_logits, num_inputs, seed=1) * num_inputs**-0.5,
        base=normal(num_logits, seed=2),
        scale=floats([0.7] if is_head else [0.7, 1.3, 2.1]),
        rms_eps=0.3,
        eps=0.01,
        sinkhorn_iters=0 if is_head else 20,
        norm_weight=1 + normal(hidden_size, seed=3, dtype=dtype) / 5,
        norm_eps=0.2,
    )


def make_inputs(num_tokens, num_streams, hidden_size, dtype):
    streams = normal(num_tokens, num_streams, hidden_size, seed=4, dtype=dtype)
    mix = normal(num_tokens, (1 + num_streams) * num_streams, seed=5) / 3
    return streams, StreamWrite(normal(num_tokens, hidden_size, seed=6, dtype=dtype), mix)


def assert_matches(streams, write, read):
    tolerance = {"rtol": TOLERANCE[streams.dtype], "atol": TOLERANCE[streams.dtype]}
    written, x, mix = kernels().read_streams(streams, write, read)
    if write:
        torch.testing.assert_close(written, references().write_streams(streams, write), **tolerance)
        torch.testing.assert_close(written, kernels().write_streams(streams, write), **tolerance)
    _, expected_x, expected_mix = references().read_streams(written, None, read)
    torch.testing.assert_close(x, expected_x, **tolerance)
    # The coefficients have float32's precision, whatever the model's dtype.
    torch.testing.assert_close(mix, expected_mix, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_tokens", "num_streams"), [(1, 4), (19, 4), (3, 3), (2, 1)])
def test_a_write_and_a_read(num_tokens, num_streams, dtype):
    inputs = make_inputs(num_tokens, num_streams, 72, dtype)
    assert_matches(*inputs, make_read(num_streams, 72, dtype))


@pytest.mark.parametrize("is_head", [False, True])
@pytest.mark.parametrize("writes", [False, True])
def test_the_first_read_and_the_head(writes, is_head):
    streams, write = make_inputs(3, 4, 64, DTYPES[-1])
    assert_matches(streams, write if writes else None, make_read(4, 64, DTYPES[-1], is_head))


@pytest.mark.parametrize("num_tokens", [200, 8192])
def test_the_tiles_of_long_steps(monkeypatch, num_tokens):
    rule = tiles.for_write
    monkeypatch.setattr(tiles, "for_write", lambda _, *rest: rule(num_tokens, *rest))
    monkeypatch.setattr(tiles, "tokens_per_mix_program", lambda *_: 4)
    assert_matches(*make_inputs(5, 4, 600, DTYPES[-1]), make_read(4, 600, DTYPES[-1]))


def test_large_logits_and_a_padding_token_of_nan():
    streams, write = make_inputs(3, 4, 64, torch.float32)
    read = make_read(4, 64, torch.float32)._replace(eps=1e-6)
    read = read._replace(base=read.base * 60)
    expected = references().read_streams(streams, write, read)
    streams[2] = torch.nan
    for ours, theirs in zip(kernels().read_streams(streams, write, read), expected, strict=True):
        torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
@pytest.mark.parametrize("hidden_size", [4096, 7168])
@pytest.mark.parametrize("num_tokens", [1, 33, 300, 2500])
def test_published_shapes(num_tokens, hidden_size):
    inputs = make_inputs(num_tokens, 4, hidden_size, torch.bfloat16)
    assert_matches(*inputs, make_read(4, hidden_size, torch.bfloat16))
