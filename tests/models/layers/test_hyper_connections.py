"""The hyper-connection layers against transformers' DeepSeek-V4, as traced and as fused."""

import types

import pytest
import torch
from torch import nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as theirs

from stepgraph.compile.passes import PASSES
from stepgraph.models.layers.basic import RMSNorm, ZeroCenteredRMSNorm
from stepgraph.models.layers.hyper_connections import HyperConnection, HyperHead
from tests.checkpoints import randomized
from tests.engines import DEVICE
from tests.kernels.steps import normal
from tests.marks import slow

CONFIG = types.SimpleNamespace(
    hidden_size=48, hc_mult=4, hc_sinkhorn_iters=3, hc_eps=0.01, rms_norm_eps=0.1
)


@pytest.fixture(scope="module")
def layers():
    """Two sublayers and the head: transformers', and ours with the same weights."""
    reference = nn.ModuleList(
        [
            theirs.DeepseekV4HyperConnection(CONFIG),
            theirs.DeepseekV4HyperConnection(CONFIG),
            theirs.DeepseekV4HyperHead(CONFIG),
            theirs.DeepseekV4RMSNorm(48, 0.2),
        ]
    )
    randomized(reference).requires_grad_(False).to(DEVICE)
    connections = [HyperConnection(48, 4, 3, 0.01, 0.1) for _ in range(2)]
    ours = nn.ModuleList([*connections, HyperHead(48, 4, 0.01, 0.1), RMSNorm(48, 0.2)])
    ours.load_state_dict(reference.state_dict(), assign=True)
    return reference, ours


def run_theirs(layers, streams):
    *connections, head, norm = layers
    streams = streams[None]
    for connection in connections:
        post, comb, x = connection(streams)
        streams = post[..., None] * norm(x).sin()[:, :, None] + comb.mT @ streams
    return norm(head(streams))[0]


def run_ours(layers, streams, batch):
    *connections, head, norm = layers
    for connection in connections:
        x, mix = connection.read(streams, norm, batch)
        streams = connection.write(streams, x.sin(), mix, batch)
    return head(streams, norm, batch)


@pytest.mark.parametrize("platform", ["torch", slow("triton")])
def test_they_match_transformers(layers, platform):
    reference, ours = layers
    batch = types.SimpleNamespace(platform=platform)
    streams = normal(5, 4, 48)
    expected = run_theirs(reference, streams)
    torch.testing.assert_close(run_ours(ours, streams, batch), expected)
    torch.testing.assert_close(run_ours(ours, streams.flatten(1), batch), expected)
    embedded = streams[:, :1].expand(-1, 4, -1)
    torch.testing.assert_close(run_ours(ours, embedded, batch), run_theirs(reference, embedded))


@pytest.mark.slow
def test_each_write_back_is_fused_with_the_next_read(layers):
    reference, ours = layers
    operations = []

    def backend(graph, inputs):
        assert not PASSES["fuse_hyper_connections"].run(graph.graph, "torch").refusals
        graph.graph.lint()
        graph.recompile()
        operations.extend(str(x.target) for x in graph.graph.nodes if "stepgraph" in str(x.target))
        return torch._inductor.compile(graph, inputs)

    streams = normal(5, 4, 48)
    compiled = torch.compile(run_ours, backend=backend, fullgraph=True, dynamic=False)
    output = compiled(ours, streams, types.SimpleNamespace(platform="torch"))
    torch.testing.assert_close(output, run_theirs(reference, streams))
    assert operations == ["stepgraph.read_streams", *["stepgraph.write_and_read_streams"] * 2]


def test_what_the_kernels_cannot_do_is_refused(layers):
    _, (connection, _, _, norm) = layers
    batch = types.SimpleNamespace(platform="torch")
    with pytest.raises(TypeError, match="no ZeroCenteredRMSNorm"):
        connection.read(normal(5, 4, 48), ZeroCenteredRMSNorm(48, 0.1), batch)
    with pytest.raises(ValueError, match=r"shape \[48\], and should have 192 elements"):
        connection.read(normal(5, 48), norm, batch)
    with pytest.raises(ValueError, match="hc_mult"):
        HyperConnection(48, 5, 20, 1e-6, 1e-6)
    with pytest.raises(ValueError, match="hc_sinkhorn_iters"):
        HyperConnection(48, 4, 0, 1e-6, 1e-6)
