"""Teach stepgraph OLMo 2, then check it against transformers on a small random checkpoint."""

import tempfile

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepgraph
from stepgraph import models


class SelfAttention(nn.Module):
    def __init__(self, config: models.ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        num_heads = config.num_attention_heads
        num_kv_heads = config.num_key_value_heads
        self.head_dim = size // num_heads
        kv_size = num_kv_heads * self.head_dim
        parts = {"q_proj": size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = models.MergedLinear(size, parts)
        self.q_norm = models.RMSNorm(size, config.rms_norm_eps)
        self.k_norm = models.RMSNorm(kv_size, config.rms_norm_eps)
        self.attention = models.Attention(num_heads, num_kv_heads, self.head_dim)
        self.o_proj = models.Linear(size, size)

    def forward(self, x: Tensor, rotary: models.Rotary, batch: models.Batch) -> Tensor:
        query, key, value = self.qkv_proj(x)
        query = rotary(models.split_heads(self.q_norm(query), self.head_dim), batch.positions)
        key = rotary(models.split_heads(self.k_norm(key), self.head_dim), batch.positions)
        value = models.split_heads(value, self.head_dim)
        return self.o_proj(self.attention(query, key, value, batch))


class MLP(nn.Module):
    def __init__(self, size: int, intermediate_size: int) -> None:
        super().__init__()
        parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        self.gate_up_proj = models.MergedLinear(size, parts)
        self.down_proj = models.Linear(intermediate_size, size)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x)
        return self.down_proj(F.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config: models.ModelConfig) -> None:
        super().__init__()
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = models.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.post_feedforward_layernorm = models.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, rotary: models.Rotary, batch: models.Batch) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(x, rotary, batch))
        return x + self.post_feedforward_layernorm(self.mlp(x))


class Olmo2(models.CausalLM):
    def __init__(self, config: models.ModelConfig) -> None:
        super().__init__()
        self.embed_tokens = models.Embedding(config.vocab_size, config.hidden_size)
        self.rotary = models.Rotary(config, config.hidden_size // config.num_attention_heads)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = models.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = models.output_head(self.embed_tokens, config.get("tie_word_embeddings"))

    def forward(self, tokens: Tensor, batch: models.Batch) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, self.rotary, batch)
        return self.norm(x)


stepgraph.register_model("Olmo2ForCausalLM", Olmo2)

if __name__ == "__main__":
    from transformers import Olmo2Config, Olmo2ForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    torch.manual_seed(0)
    reference = Olmo2ForCausalLM(Olmo2Config(num_hidden_layers=3, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        llm = stepgraph.LLM(folder, dtype="float32", skip_tokenizer_init=True, max_num_seqs=8)
    prompt = [5, 17, 300, 42]
    params = stepgraph.SamplingParams(temperature=0, max_tokens=8)
    ours = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids
    theirs = reference.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :]
    llm.explain()
    print("\nThe same tokens as transformers:", ours == theirs.tolist())
