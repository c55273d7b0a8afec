"""Checkpoints that draft, in their published layouts, and what plain PyTorch computes from them."""

import json
import shutil

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from stepgraph import Proposer
from stepgraph.graphs.capture import CapturedGraph
from stepgraph.graphs.keys import default_capture_sizes
from tests.checkpoints import VARIANTS, VOCAB_SIZE, edit_config, reference_model, save_checkpoint
from tests.engines import DEVICE, engine_of, run_ahead, small_llm
from tests.runtime.speculation.vocabularies import expected_maps

MASK_TOKEN = 510
HIDDEN_SIZE, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, EPS, THETA = 64, 4, 2, 32, 1e-5, 500.0
_HEAD_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": NUM_HEADS,
    "num_key_value_heads": NUM_KV_HEADS,
    "head_dim": HEAD_DIM,
    "rms_norm_eps": EPS,
    "rope_theta": THETA,
    "max_position_embeddings": 32,
}


def speculating(folder, drafting, depth=3, **arguments):
    """It drafts whatever that costs. On a CPU it runs ahead and pads its steps, as on a GPU."""
    llm = small_llm(folder, speculative_config={"back_off": False} | drafting, **arguments)
    run_ahead(llm, depth)
    if DEVICE == "cpu":
        graphs = engine_of(llm).core.runner.graphs
        graphs.policy.sizes = default_capture_sizes(
            engine_of(llm).plan.limits.max_num_batched_tokens
        )

        def capture(key, run):
            run(key)
            graphs.captured_graphs[key] = CapturedGraph(lambda: run(key), 1)

        graphs.capture_missing = lambda keys, run, *_: [
            capture(x, run) or graphs.find(x) for x in keys
        ]
    return llm


def acceptance(llm):
    """Draft tokens, and how often each position's was accepted."""
    metrics = {x.name.removeprefix("stepgraph:spec_decode_num_"): x for x in llm.get_metrics()}
    assert metrics["accepted_tokens"].value == sum(metrics["accepted_tokens_per_pos"].values)
    return metrics["draft_tokens"].value, metrics["accepted_tokens_per_pos"].values


class Repeat(Proposer):
    def propose(self, tokens, most):
        earlier = (tokens[:-1] == tokens[-1]).nonzero()[0]
        return tokens[earlier[-1] + 1 :][:most] if len(earlier) else np.zeros(0, int)


def save_relative(target, folder, noise=0.006):
    """A model that mostly agrees with the target."""
    shutil.copytree(target, folder, dirs_exist_ok=True)
    generator, weights = torch.Generator().manual_seed(1), load_file(folder / "model.safetensors")
    blurred = {k: x + noise * torch.randn(x.shape, generator=generator) for k, x in weights.items()}
    save_file(blurred, folder / "model.safetensors")
    return folder


def _random(shapes):
    generator = torch.Generator().manual_seed(2)
    return {
        name: torch.randn(shape, generator=generator) * 0.15 + ("norm" in name)
        for name, shape in shapes.items()
    }


def _layer_shapes(prefix, inputs):
    shapes = {
        "self_attn.q_proj": (NUM_HEADS * HEAD_DIM, inputs),
        "self_attn.k_proj": (NUM_KV_HEADS * HEAD_DIM, inputs),
        "self_attn.v_proj": (NUM_KV_HEADS * HEAD_DIM, inputs),
        "self_attn.o_proj": (HIDDEN_SIZE, NUM_HEADS * HEAD_DIM),
        "post_attention_layernorm": (HIDDEN_SIZE,),
        "mlp.gate_proj": (96, HIDDEN_SIZE),
        "mlp.up_proj": (96, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, 96),
    }
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def save_eagle(target, folder):
    """As the authors publish it: a pickle, with a copy of the embedding and no head."""
    shapes = _layer_shapes("layers.0", HIDDEN_SIZE) | {
        "fc.weight": (HIDDEN_SIZE, 2 * HIDDEN_SIZE),
        "fc.bias": (HIDDEN_SIZE,),
    }
    embedding = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    torch.save(_random(shapes) | {"embed_tokens.weight": embedding}, folder / "pytorch_model.bin")
    config = _HEAD_CONFIG | {"architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_eagle3(folder, speculators=False):
    """With a small vocabulary. The authors leave the embedding out, and speculators does not."""
    layer, drafted = "layers.0" if speculators else "midlayer", 300
    shapes = _layer_shapes(layer, 2 * HIDDEN_SIZE) | {
        "fc.weight": (HIDDEN_SIZE, 3 * HIDDEN_SIZE),
        "lm_head.weight": (drafted, HIDDEN_SIZE),
        **{
            f"{x}.weight": (HIDDEN_SIZE,)
            for x in (f"{layer}.hidden_norm", f"{layer}.input_layernorm", "norm")
        },
    }
    config = _HEAD_CONFIG | {"architectures": ["LlamaForCausalLMEagle3"]}
    if speculators:
        shapes["embed_tokens.weight"] = (VOCAB_SIZE, HIDDEN_SIZE)
        config = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": _HEAD_CONFIG,
            "target_hidden_size": None,
            "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        }
    ids = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(3))[:drafted].sort()[0]
    maps = {"d2t": ids - torch.arange(drafted), "t2d": torch.isin(torch.arange(VOCAB_SIZE), ids)}
    save_file(_random(shapes) | maps, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": drafted}))
    return folder


def save_peagle(folder, speculators=False):
    """EAGLE-3 with a second layer. The authors' larger one has biases and the whole vocabulary."""
    save_eagle3(folder, speculators)
    weights = load_file(folder / "model.safetensors")
    shapes = _layer_shapes("layers.1", HIDDEN_SIZE) | {
        "layers.1.input_layernorm.weight": (HIDDEN_SIZE,),
        "embed_tokens.weight": (VOCAB_SIZE, HIDDEN_SIZE),
        "mask_hidden": (1, 1, 3 * HIDDEN_SIZE) if speculators else (1, 3 * HIDDEN_SIZE),
    }
    if speculators:
        edit_config(
            folder,
            architectures=["PEagleSpeculator"],
            speculators_model_type="peagle",
            transformer_layer_config=_HEAD_CONFIG | {"num_hidden_layers": 2},
            mask_token_id=MASK_TOKEN,
        )
    else:
        for name, weight in (weights | _random(shapes)).items():
            if "self_attn" in name:
                shapes[name.replace("weight", "bias")] = (len(weight),)
        shapes["input_norm.weight"] = (3 * HIDDEN_SIZE,)
        shapes["lm_head.weight"] = (VOCAB_SIZE, HIDDEN_SIZE)
        weights |= {"d2t": torch.zeros(VOCAB_SIZE).long(), "t2d": torch.ones(VOCAB_SIZE).bool()}
        edit_config(
            folder,
            num_hidden_layers=2,
            attention_bias=True,
            norm_before_fc=True,
            draft_vocab_size=VOCAB_SIZE,
            ptd_token_id=MASK_TOKEN,
        )
    save_file(weights | _random(shapes), folder / "model.safetensors")
    return folder


def save_with_prediction_layer(folder, name="deepseek-v3"):
    """A model of three layers, and a fourth for MTP. `whole` has all four as plain layers."""
    family, fields = VARIANTS[name]
    whole = save_checkpoint((family, fields | {"num_hidden_layers": 4}), folder / "whole")
    shutil.copytree(whole, folder, dirs_exist_ok=True)
    weights = load_file(whole / "model.safetensors")
    norms = {f"{name}.weight": (HIDDEN_SIZE,) for name in ("enorm", "hnorm", "shared_head.norm")}
    extra = _random(norms | {"eh_proj.weight": (HIDDEN_SIZE, 2 * HIDDEN_SIZE)})
    if family != "glm4_moe":  # GLM-4.6 has no such copies
        extra["embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        extra["shared_head.head.weight"] = weights["lm_head.weight"].clone()
    weights |= {f"model.layers.3.{name}": x for name, x in extra.items()}
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_with_qwen_head(name, folder):
    """One of Qwen's hybrids, and `mtp.*` tensors that are shaped like its last layer's."""
    save_checkpoint(name, folder)
    weights = load_file(folder / "model.safetensors")
    shapes = {
        "mtp.layers.0." + key.partition("layers.3.")[2]: tuple(weight.shape)
        for key, weight in weights.items()
        if "layers.3." in key
    }
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"mtp.{norm}.weight"] = (HIDDEN_SIZE,)
    shapes["mtp.fc.weight"] = (HIDDEN_SIZE, 2 * HIDDEN_SIZE)
    save_file(weights | _random(shapes), folder / "model.safetensors")
    return folder


def _norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def _finish_layer(weights, prefix, attended_from, residual):
    def linear(name, x):
        bias = weights.get(f"{prefix}.{name}.bias")
        return F.linear(x, weights[f"{prefix}.{name}.weight"], bias)

    angles = torch.arange(len(residual))[:, None] * THETA ** (
        -torch.arange(0, HEAD_DIM, 2) / HEAD_DIM
    )
    turn = torch.polar(torch.ones_like(angles), angles)

    def heads(name, rotated):
        x = (
            linear(f"self_attn.{name}_proj", attended_from)
            .unflatten(1, (-1, HEAD_DIM))
            .transpose(0, 1)
        )
        pairs = torch.complex(*x.chunk(2, -1)) * turn
        return torch.cat([pairs.real, pairs.imag], -1) if rotated else x

    inputs = heads("q", True), heads("k", True), heads("v", False)
    attended = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    x = residual + linear("self_attn.o_proj", attended.transpose(0, 1).flatten(1))
    y = _norm(x, weights[f"{prefix}.post_attention_layernorm.weight"])
    return x + linear(
        "mlp.down_proj", F.silu(linear("mlp.gate_proj", y)) * linear("mlp.up_proj", y)
    )


@torch.no_grad()
def reference_draft_logits(target, drafting, known, drafts):
    """Of the last of `drafts`, or of all if they are parallel. Nothing is cached."""
    method, folder = drafting["method"], drafting.get("model", target)
    if method == "draft_model":
        return _draft_model(drafting, known, drafts)
    model = reference_model(target)
    states = [
        x[0]
        for x in model.model(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states
    ]
    if drafting.get("parallel_drafting"):
        return _peagle(folder, states, known, len(drafts))
    is_qwen_head = method == "mtp" and model.config.model_type.startswith("qwen")
    hidden, run, to_logits = (_qwen_mtp if is_qwen_head else _HEADS[method])(model, folder, states)
    for count in range(len(drafts)):
        output = run(torch.tensor(known[1:] + drafts[:count]), hidden)[-1:]
        hidden = torch.cat([hidden, output])
    return to_logits(output[0])[None]


def _draft_model(drafting, known, drafts):
    folder = drafting["model"]
    model = reference_model(folder)
    to_draft = shared = range(model.config.vocab_size)
    if drafting.get("use_heterogeneous_vocab"):
        to_draft, shared = expected_maps(folder)
    tokens, count = [to_draft[token] for token in known + drafts[:-1]], 1
    if drafting.get("parallel_drafting"):
        tokens[len(known) :], count = [MASK_TOKEN] * (len(drafts) - 1), len(drafts)
    logits = model(torch.tensor([tokens])).logits[0, -count:]
    logits[:, [x for x in range(logits.shape[1]) if x not in shared]] = -torch.inf
    return logits


def _peagle(folder, states, known, count):
    weights = load_file(folder / "model.safetensors")
    is_authors = "input_norm.weight" in weights
    first, taps = ("midlayer", (2, 1, 0)) if is_authors else ("layers.0", (0, 1, 2))
    features = torch.cat([states[index] for index in taps], -1)
    features = torch.cat([features, *[weights["mask_hidden"].view(1, -1)] * (count - 1)])
    if is_authors:
        features = _norm(features, weights["input_norm.weight"])
    x = features @ weights["fc.weight"].T
    embedded = weights["embed_tokens.weight"][known[1:] + [MASK_TOKEN] * (count - 1)]
    both = [
        _norm(embedded, weights[f"{first}.input_layernorm.weight"]),
        _norm(x, weights[f"{first}.hidden_norm.weight"]),
    ]
    x = _finish_layer(weights, first, torch.cat(both, -1), x)
    x = _finish_layer(weights, "layers.1", _norm(x, weights["layers.1.input_layernorm.weight"]), x)
    return _norm(x[-count:], weights["norm.weight"]) @ weights["lm_head.weight"].T


def _eagle(model, folder, states):
    weights = torch.load(folder / "pytorch_model.bin")

    def run(tokens, hidden):
        both = torch.cat([weights["embed_tokens.weight"][tokens], hidden], -1)
        x = F.linear(both, weights["fc.weight"], weights["fc.bias"])
        return _finish_layer(weights, "layers.0", x, x)

    return states[-1], run, model.lm_head


def _eagle3(model, folder, states):
    weights = load_file(folder / "model.safetensors")
    speculators = "embed_tokens.weight" in weights
    layer, taps = ("layers.0", (0, 1, 2)) if speculators else ("midlayer", (2, 1, 0))
    embedding = weights.get("embed_tokens.weight", model.model.embed_tokens.weight)

    def run(tokens, hidden):
        normed = _norm(hidden, weights[f"{layer}.hidden_norm.weight"])
        embedded = _norm(embedding[tokens], weights[f"{layer}.input_layernorm.weight"])
        both = torch.cat([embedded, normed], -1)
        return _finish_layer(weights, layer, both, normed if speculators else hidden)

    hidden = torch.cat([states[index] for index in taps], -1) @ weights["fc.weight"].T
    return hidden, run, lambda x: weights["lm_head.weight"] @ _norm(x, weights["norm.weight"])


def _mtp(model, folder, states):
    """On transformers' own module for such a layer."""
    from transformers.modeling_layers import MtpLayer

    whole, weights = reference_model(folder / "whole"), load_file(folder / "model.safetensors")
    block = whole.model.layers[3]
    layer = MtpLayer(whole.config, lambda *_: block, type(block.input_layernorm), 0)
    for ours in ("enorm", "hnorm", "eh_proj", "shared_head.norm"):
        theirs = layer.get_submodule(ours.replace("shared_head.", "post_"))
        theirs.weight.copy_(weights[f"model.layers.3.{ours}.weight"])

    def run(tokens, hidden):
        embedded, positions = (
            model.model.embed_tokens(tokens)[None],
            torch.arange(len(tokens))[None],
        )
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        angles = model.model.rotary_emb(embedded, positions)
        return layer(embedded, hidden[None], angles, mask, positions, None)[0]

    return states[-1], run, model.lm_head


def _qwen_mtp(model, folder, states):
    """transformers has no such head. This is written from the checkpoint's tensors alone."""
    stored = load_file(folder / "model.safetensors")
    weights = {key.removeprefix("mtp."): x for key, x in stored.items() if key.startswith("mtp.")}
    config = model.config

    def norm(name, x):
        inverse_rms = (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).rsqrt()
        return x * inverse_rms * (1 + weights[f"{name}.weight"])

    def linear(name, x):
        return x @ weights[f"layers.0.{name}.weight"].T

    def mlp(name, x):
        gated = F.silu(linear(f"{name}.gate_proj", x)) * linear(f"{name}.up_proj", x)
        return linear(f"{name}.down_proj", gated)

    def rotated(name, x):
        x, size = norm(f"layers.0.self_attn.{name}", x).transpose(0, 1), HEAD_DIM // 4
        frequencies = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        angles = torch.arange(x.shape[1])[:, None] * frequencies
        pairs = torch.complex(*x[..., :size].chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([pairs.real, pairs.imag, x[..., size:]], -1)

    def attention(x):
        query, gate = linear("self_attn.q_proj", x).view(len(x), NUM_HEADS, 2, -1).unbind(2)
        key, value = (linear(f"self_attn.{y}_proj", x).view(len(x), -1, HEAD_DIM) for y in "kv")
        inputs = rotated("q_norm", query), rotated("k_norm", key), value.transpose(0, 1)
        attended = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        return linear("self_attn.o_proj", (attended.transpose(0, 1) * gate.sigmoid()).flatten(1))

    def feed_forward(x):
        if "layers.0.mlp.gate.weight" not in weights:
            return mlp("mlp", x)
        probs, chosen = linear("mlp.gate", x).softmax(-1).topk(config.num_experts_per_tok)
        y = linear("mlp.shared_expert_gate", x).sigmoid() * mlp("mlp.shared_expert", x)
        for expert in range(config.num_experts):
            share = (probs * (chosen == expert)).sum(1) / probs.sum(1)
            y = y + share[:, None] * mlp(f"mlp.experts.{expert}", x)
        return y

    def run(tokens, hidden):
        embedded = norm("pre_fc_norm_embedding", model.model.embed_tokens(tokens))
        x = torch.cat([embedded, norm("pre_fc_norm_hidden", hidden)], -1) @ weights["fc.weight"].T
        x = x + attention(norm("layers.0.input_layernorm", x))
        return norm("norm", x + feed_forward(norm("layers.0.post_attention_layernorm", x)))

    return states[-1], run, model.lm_head


_HEADS = {"eagle": _eagle, "eagle3": _eagle3, "mtp": _mtp}
