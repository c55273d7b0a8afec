"""Each pass fires where it should, leaves near misses alone, and changes no result."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from stepgraph import Platform
from stepgraph.compile.fx_code import needs_inductor
from stepgraph.compile.passes import PASSES
from stepgraph.kernels import platforms
from stepgraph.kernels.attention.calls import AttentionCall
from stepgraph.kernels.attention.paged_reference import NO_ROPE
from stepgraph.kernels.linear.ops import ProjectCall, WeightArguments
from stepgraph.kernels.linear.projection_reference import ACTIVATIONS
from stepgraph.kernels.linear.quantize_reference import NO_QUANT
from stepgraph.kernels.linear.weight import UNQUANTIZED
from stepgraph.kernels.moe.expert_parallel import ExpertShard
from stepgraph.kernels.moe.ops import ComputeCall, RouteCall
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.op_arguments import pack, unpack
from stepgraph.models.layers.attention import Attention, split_heads
from tests.checkpoints import logprob_errors
from tests.engines import DEVICE, greedy, prompts_of, run, small_llm
from tests.kernels.steps import STEPS, kernels, normal, prepared_step, references

UNCOUNTED = ("fuse_adapters", "fuse_attention_gate", "fuse_hyper_connections", "fuse_quantization")
ALL = dict.fromkeys(PASSES.keys() - UNCOUNTED, True)


FUSED = [
    ("qwen3", None, [3, 12, 6, 6, 0]),
    ("llama-bias", None, [3, 12, 6, 6, 0]),
    ("gpt2", None, [0, 12, 6, 6, 0]),
    ("opt-350m", None, [0, 14, 1, 6, 0]),
    ("granitemoe", None, [3, 9, 3, 3, 3]),
    ("deepseek-v3", None, [0, 15, 7, 4, 2]),
    ("gemma3", None, [3, 12, 1, 0, 0]),
    ("qwen3", "fuse_rotation", [12, 6, 6, 0]),
    ("qwen3", "fuse_projections", [3, 0, 0, 0]),
    ("qwen3", "fuse_norms", [3, 12, 6, 0]),
    ("qwen3", "fuse_residuals", [3, 12, 6, 0]),
]


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(("name", "off", "counts"), FUSED[2:8])
def test_fused_graphs_match_transformers(checkpoint, capsys, name, off, counts):
    assert_fused_model_matches(checkpoint(name), capsys, off, counts)


@pytest.mark.parametrize(
    ("name", "off", "counts"),
    [FUSED[0], *(pytest.param(*case, marks=pytest.mark.slow) for case in FUSED[1:])],
)
def test_fused_models_match_transformers(checkpoint, capsys, name, off, counts):
    assert_fused_model_matches(checkpoint(name), capsys, off, counts)


def assert_fused_model_matches(folder, capsys, off, counts):
    config = {"pass_config": ALL | ({off: False} if off else {})}
    with small_llm(folder, compilation_config=config) as llm:
        outputs = run(llm, prompts_of(1, 70, 9), [greedy(n, logprobs=2) for n in (9, 3, 6)])
        llm.explain()
    lines = capsys.readouterr().out.splitlines()
    assert [
        int(line.split()[-1])
        for line in lines
        if "fusions by" in line and not any(name in line for name in UNCOUNTED)
    ] == counts
    assert max(logprob_errors(folder, output).max() for output in outputs) < 1e-3


def count_fusions(name, graph, platform="torch"):
    return len(PASSES[name].run(graph.graph, platform).rewrites)


def fusions(function, platform="torch"):
    """What the projection passes count in `function(x, weight, norm_weight)`. Checks its result."""
    counts = []

    def backend(graph, inputs):
        names = ("fuse_projections", "fuse_norms", "fuse_residuals")
        counts.extend(count_fusions(name, graph, platform) for name in names)
        graph.graph.lint()
        graph.recompile()
        return graph

    def inputs():
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(shape, generator=generator) for shape in ((8, 8), (8, 8), (8,))]

    fused = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    torch.testing.assert_close(fused(*inputs()), function(*inputs()))
    return counts


def norm(x, norm_weight):
    return F.rms_norm(x, (8,), norm_weight, 1e-6)


def zero_centered_block(x, w, g):
    x = x + F.linear(x, w)
    return F.linear(torch.ops.stepgraph.zero_centered_rms_norm(x, g, 1e-6), w)


def squared_addend(x, w, g):
    y = F.linear(x, w).relu()
    return y.square() + y


def gate_on_the_second_half(x, w, g):
    up, gate = F.linear(x, w).chunk(2, dim=-1)
    return F.silu(gate) * up


def halves_of_the_tokens(x, w, g):
    gate, up = F.linear(x, w).chunk(2)
    return F.silu(gate) * up


def activated_and_kept(x, w, g):
    y = F.linear(x, w)
    return F.relu(y) + y


def norm_read_twice(x, w, g):
    y = norm(x, g)
    return F.linear(y, w) * y


def input_changed_after_its_norm(x, w, g):
    y = norm(x, g)
    x.mul_(2)
    return F.linear(y, w)


def input_changed_before_the_addition(x, w, g):
    y = F.linear(x, w)
    x *= 2
    return norm(x + y, g)


def input_changed_out_of_sight(x, w, g):
    y = norm(x, g)
    bits = x.view(torch.int32)
    bits &= 2**31 - 1
    return F.linear(y, w)


def gated_into_a_buffer(x, w, g):
    gate, up = F.linear(x, w).chunk(2, dim=-1)
    buffer = torch.zeros_like(up)
    torch.mul(F.silu(gate), up, out=buffer)
    return buffer


def residual_read_before_its_norm(x, w, g):
    x = F.linear(x, w) + x
    return x.sum() * F.linear(norm(x, g), w)


CASES = {
    "whole block": (lambda x, w, g: F.gelu(F.linear(norm(x + F.linear(x, w), g), w)), [2, 1, 1]),
    "zero-centered norm": (zero_centered_block, [2, 1, 1]),
    "ReLU read beside its square": (squared_addend, [1, 0, 0]),
    "computed weight": (lambda x, w, g: F.linear(x, w * 2), [0, 0, 0]),
    "three dimensions": (lambda x, w, g: F.linear(x[None], w), [0, 0, 0]),
    "computed norm weight": (lambda x, w, g: F.linear(norm(x, g + 1), w), [1, 0, 0]),
    "norm of all": (lambda x, w, g: F.linear(F.layer_norm(x, (8, 8)), w), [1, 0, 0]),
    "broadcast addition": (lambda x, w, g: norm(g + F.linear(x, w), g), [1, 0, 0]),
    "scaled addition": (lambda x, w, g: norm(torch.add(x, F.linear(x, w), alpha=2), g), [1, 0, 0]),
    "activated addend": (lambda x, w, g: norm(x + F.linear(x, w).relu(), g), [1, 0, 0]),
    "scaled addend": (lambda x, w, g: norm(x + 0.3 * F.linear(x, w), g), [1, 0, 1]),
    "scaled by a tensor": (lambda x, w, g: norm(x + F.linear(x, w) * g, g), [1, 0, 0]),
    "gate on the second half": (gate_on_the_second_half, [1, 0, 0]),
    "halves of the tokens": (halves_of_the_tokens, [1, 0, 0]),
    "activated and kept": (activated_and_kept, [1, 0, 0]),
    "norm read twice": (norm_read_twice, [1, 0, 0]),
    "input changed after its norm": (input_changed_after_its_norm, [1, 0, 0]),
    "input changed before the addition": (input_changed_before_the_addition, [1, 0, 0]),
    "input changed out of sight": (input_changed_out_of_sight, [1, 0, 0]),
    "gated into a buffer": (gated_into_a_buffer, [1, 0, 0]),
    "residual read before its norm": (residual_read_before_its_norm, [2, 1, 1]),
}


@pytest.mark.parametrize("case", CASES)
def test_projection_patterns(case):
    function, expected = CASES[case]
    assert fusions(function) == expected


def recording_platform(monkeypatch, name):
    """Registers "a user's", whose operation `name` records its arguments."""
    recorded = []

    @functools.wraps(getattr(Platform(), name))
    def operation(*arguments):
        recorded.append(arguments)
        return getattr(Platform(), name)(*arguments)

    monkeypatch.setitem(platforms._registered, "a user's", Platform(**{name: operation}))
    return recorded


@pytest.mark.parametrize("name", ["project", "add_and_project"])
def test_a_users_platform_gets_no_zero_centered_norm(monkeypatch, name):
    recording_platform(monkeypatch, name)
    assert fusions(lambda *inputs: zero_centered_block(*inputs), "a user's") == [2, 0, 0]


def gated_relu2(x, w):
    gate, up = F.linear(x, w).chunk(2, dim=-1)
    return F.relu(gate).square() * up


@pytest.mark.parametrize(
    ("function", "platform", "expected"),
    [
        (lambda x, w: ACTIVATIONS["relu2"](F.linear(x, w)), "torch", ("relu2", False)),
        (lambda x, w: F.linear(x, w).relu() ** 2, "torch", ("relu2", False)),
        (lambda x, w: F.linear(x, w).relu() ** 3, "torch", ("relu", False)),
        (lambda x, w: 2 ** F.linear(x, w).relu(), "torch", ("relu", False)),
        (lambda x, w: F.linear(x, w).relu().square(), "a user's", ("relu", False)),
        (gated_relu2, "torch", ("relu2", True)),
    ],
)
def test_relu2_patterns(monkeypatch, function, platform, expected):
    recording_platform(monkeypatch, "project")
    found = []

    def backend(graph, inputs):
        count_fusions("fuse_projections", graph, platform)
        (call,) = graph.graph.find_nodes(op="call_function", target=torch.ops.stepgraph.project)
        epilogue = unpack(ProjectCall, call.args).epilogue
        found.append((epilogue.activation, epilogue.gated))
        graph.recompile()
        return graph

    inputs = torch.randn(3, 8), torch.randn(8, 8)
    fused = torch.compile(function, backend=backend, fullgraph=True)
    torch.testing.assert_close(fused(*inputs), function(*inputs))
    assert found == [expected]


@pytest.mark.parametrize(
    ("change", "rotated", "normed"),
    [
        ("nothing", True, True),
        ("another eps for keys", True, False),
        ("another table for keys", False, False),
        ("shifted positions", False, False),
        ("shifted positions for attention too", False, False),
        ("queries read again", False, False),
    ],
)
def test_rope_patterns(change, rotated, normed):
    def attend(heads, norm_weight, tables, positions, cache):
        at = positions + 1 if "shifted" in change else positions
        query = torch.ops.stepgraph.rotate(norm(heads, norm_weight), tables[0], at)
        key = F.rms_norm(
            heads, (8,), norm_weight, 0.5 if change == "another eps for keys" else 1e-6
        )
        key = torch.ops.stepgraph.rotate(key, tables[1 if "table" in change else 0], at)
        rest = (cache, *[at if "too" in change else positions] * 8, "torch", "paged", 1.0, 0, 0.0)
        output = torch.ops.stepgraph.attention(
            query, key, heads, *NO_ROPE, *rest, None, *NO_QUANT, None, None
        )
        return output + query if change == "queries read again" else output

    found = []

    def backend(graph, inputs):
        count = count_fusions("fuse_rotation", graph)
        (call,) = graph.graph.find_nodes(op="call_function", target=torch.ops.stepgraph.attention)
        found.extend([count == 1, call.args[4] is not None])
        return lambda *inputs: inputs[:1]

    tables = [torch.ones(9, 8), torch.ones(9, 8)]
    inputs = torch.ones(3, 2, 8), torch.ones(8), tables, torch.arange(3), torch.ones(4)
    torch.compile(attend, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    assert found == [rotated, normed]


def run_passes_on_gated_attention(combine, platform="torch", rotary_dim=4):
    """Qwen3.5's layer. Returns the graph after all passes, its attention, and the refusals."""
    shapes = [(64, 8), (8,), (8, 16)]
    qkv_weight, norm_weight, output_weight = (normal(*shape) / 3 for shape in shapes)
    table = normal(800, rotary_dim)
    batch = prepared_step(references(), STEPS["mixed"], 2, 8).batch
    attention = Attention(2, 2, 8)
    attention.cache_index = attention.group = 0
    graphs, refusals = [], []

    def rotated(heads):
        heads = torch.ops.stepgraph.zero_centered_rms_norm(heads, norm_weight, 1e-6)
        return torch.ops.stepgraph.rotate(heads, table, batch.positions)

    def layer(x):
        query_and_gate, key, value = F.linear(x, qkv_weight).split([32, 16, 16], -1)
        query, gate = split_heads(query_and_gate, 16).chunk(2, dim=-1)
        output = attention(
            rotated(query), rotated(split_heads(key, 8)), split_heads(value, 8), batch
        )
        return F.linear(combine(split_heads(output, 8), gate).flatten(1), output_weight)

    def backend(graph, inputs):
        for fusion in PASSES.values():
            refusals.extend(reason for _, reason in fusion.run(graph.graph, platform).refusals)
        graph.graph.lint()
        graph.recompile()
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    batch = dataclasses.replace(batch, platform="torch")
    x = normal(len(batch.positions), 8)
    fused = torch.compile(layer, backend=backend, fullgraph=True, dynamic=False)
    torch.testing.assert_close(fused(x), layer(x))
    (graph,) = graphs
    (call,) = graph.graph.find_nodes(op="call_function", target=torch.ops.stepgraph.attention)
    return graph, unpack(AttentionCall, call.args), refusals


def gated(output, gate):
    return output * gate.sigmoid()


def test_gated_attention_leaves_inductor_nothing():
    graph, call, refusals = run_passes_on_gated_attention(gated)
    assert call.gate is not None
    assert call.rope.norm_kind == "zero_centered_rms"
    assert not refusals
    assert not needs_inductor(graph)


GATES = {
    "sigmoid first": (lambda y, gate: torch.sigmoid(gate) * y, True),
    "another function": (lambda y, gate: y * gate.tanh(), False),
    "output read again": (lambda y, gate: y * gate.sigmoid() + y, False),
    "one gate for each head": (lambda y, gate: y * gate[..., :1].sigmoid(), False),
    "gate computed later": (lambda y, gate: y * (gate + 1).sigmoid(), False),
    "gate changed first": (lambda y, gate: (gate.mul_(2), y * gate.sigmoid())[1], False),
}


@pytest.mark.parametrize("case", GATES)
def test_attention_gate_patterns(case):
    combine, is_fused = GATES[case]
    _, call, _ = run_passes_on_gated_attention(combine)
    assert (call.gate is not None) == is_fused


def test_a_users_attention_gets_only_what_the_release_gave_it(monkeypatch):
    users = dataclasses.replace(kernels(), store_and_attend=lambda *_: None)
    monkeypatch.setitem(platforms._registered, "a user's", users)
    options = {"platform": "a user's"}
    _, call, refusals = run_passes_on_gated_attention(gated, **options)
    assert (call.rope, call.gate) == (NO_ROPE, None)
    assert "the platform's own `store_and_attend` does not take partial RoPE" in refusals
    assert "the platform's own `store_and_attend` does not take a gate" in refusals

    _, call, _ = run_passes_on_gated_attention(gated, rotary_dim=8, **options)
    assert call.rope.table is not None
    assert (call.rope.query_gain, call.rope.norm_kind) == (None, "rms")


SUMS = {
    "factor and two addends": (lambda y, x: x + (y * 0.5 + x.sin()), [0.5, True, True]),
    "a third addend": (lambda y, x: y + x + x.sin() + x.cos(), [1.0, True, True]),
    "factor after an addend": (lambda y, x: (y + x) * 0.5, [1.0, True, False]),
    "broadcast addend": (lambda y, x: y + x[0], [1.0, False, False]),
    "read twice": (lambda y, x: (y + x) * y, [1.0, False, False]),
    "input changed first": (lambda y, x: y + x.mul_(2), [1.0, False, False]),
}


@pytest.mark.parametrize("case", SUMS)
def test_moe_sum_patterns(case):
    after, expected = SUMS[case]
    gate_up, down = torch.randn(3, 8, 8) / 3, torch.randn(3, 8, 4)
    token_slots = torch.zeros(5).int()
    found = []

    def function(x):
        route = RouteCall(x[:, :3], None, token_slots, Routing(2), "torch", run_after=[])
        topk_ids, topk_weights = torch.ops.stepgraph.moe_route(*pack(route))
        compute = ComputeCall(
            x=x,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            gate_up=WeightArguments(UNQUANTIZED, gate_up),
            down=WeightArguments(UNQUANTIZED, down),
            activation="silu",
            shard=ExpertShard(),
            platform="torch",
        )
        return after(torch.ops.stepgraph.moe_compute(*pack(compute)), x)

    def backend(graph, inputs):
        count_fusions("fuse_expert_sums", graph)
        graph.graph.lint()
        graph.recompile()
        (call,) = graph.graph.find_nodes(op="call_function", target=torch.ops.stepgraph.moe_compute)
        arguments = unpack(ComputeCall, call.args)
        addends = arguments.first_addend, arguments.second_addend
        found.extend([arguments.factor, *(x is not None for x in addends)])
        # Only the two nodes that take the routing's results stand between it and the experts.
        assert call.prev.prev.prev.target is torch.ops.stepgraph.moe_route
        return graph

    x, fused = torch.randn(5, 8), torch.compile(function, backend=backend, fullgraph=True)
    torch.testing.assert_close(fused(x.clone()), function(x.clone()))
    assert found == expected


@pytest.mark.slow
def test_compiled_code_runs_shared_experts_before_the_routing(checkpoint, monkeypatch):
    """Inductor moves a call down to its user, which would put them just before `moe_compute`."""
    names = []

    def recorded(name):
        def operation(*arguments):
            names.append(name)
            return getattr(Platform(), name)(*arguments)

        return operation

    expected = ["router_logits", "project", "project", "route", "mix_experts"]
    platform = Platform(**{name: recorded(name) for name in expected})
    monkeypatch.setitem(platforms._registered, "recorded", platform)
    options = {"platform": "recorded", "compilation_config": {"pass_config": ALL}}
    with small_llm(checkpoint("deepseek-v2-lite"), **options) as llm:
        run(llm, prompts_of(5), greedy(1))
    start = names.index("router_logits")
    assert names[start : start + len(expected)] == expected


@pytest.mark.usefixtures("without_inductor")
def test_passes_are_on_where_their_kernels_are(one_layer, capsys):
    with small_llm(one_layer, compilation_config=None) as llm:
        llm.explain()
    assert ("fusions by" in capsys.readouterr().out) == (DEVICE == "cuda")


@pytest.mark.parametrize(
    ("after", "count"),
    [(lambda y, x: x + y, 1), (lambda y, x: x + y + y, 0), (lambda y, x: x + 2 * y, 0)],
    ids=["added", "read twice", "scaled"],
)
def test_lora_patterns(after, count):
    weight, down, up = torch.randn(8, 8), torch.randn(1, 1, 2, 8), torch.randn(1, 8, 2)
    tables, found = (torch.tensor([[2]]), torch.tensor([0, -1, 0]), torch.tensor([0])), []

    def function(x):
        return after(
            torch.ops.stepgraph.adapt(x, F.linear(x, weight), down, up, *tables, [8], "torch"), x
        )

    def backend(graph, inputs):
        found.append(count_fusions("fuse_adapters", graph))
        graph.graph.lint()
        graph.recompile()
        return graph

    x = torch.randn(3, 8)
    torch.testing.assert_close(
        torch.compile(function, backend=backend, fullgraph=True)(x), function(x)
    )
    assert found == [count]


def w8a8_config(scheme):
    if scheme == "block":
        return {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return {"quant_method": "fp8", "activation_scheme": scheme}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    ("scheme", "head_dim", "count"),
    [("block", 128, 6), ("block", 64, 3), ("static", 64, 6), ("dynamic", 64, 0)],
)
@pytest.mark.slow
def test_fused_quantization_changes_no_result(tiny, capsys, scheme, head_dim, count):
    """Three layers, each with an activation and an attention. Half a group is no whole head."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": head_dim}
    overrides = sizes | {"quantization_config": w8a8_config(scheme)}
    logprobs = []
    for is_fused in (False, True):
        config = {"pass_config": ALL | {"fuse_quantization": is_fused}}
        options = {"load_format": "dummy", "hf_overrides": overrides, "compilation_config": config}
        with small_llm(tiny, **options) as llm:
            outputs = run(llm, prompts_of(1, 70, 9), greedy(2, logprobs=0))
            llm.explain()
        logprobs.append([x.outputs[0].cumulative_logprob for x in outputs])
    (line,) = (x for x in capsys.readouterr().out.splitlines() if "by fuse_quantization" in x)
    assert int(line.split()[-1]) == count
    assert logprobs[1] == pytest.approx(logprobs[0], abs=0.1 if DEVICE == "cuda" else 1e-5)
