"""Cohere ASR: a conformer encoder for clips of any length, and a Transformer decoder."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.causal_lm import PLAIN_DECODER
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.cohere_asr.config import check_heads, decoder_fields, encoder_fields
from stepgraph.models.families.cohere_asr.conformer import Conformer
from stepgraph.models.layers.attention import Attention, CrossAttention
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.encoder_decoder import TransformerLayer
from stepgraph.models.layers.linear import Linear
from stepgraph.models.speech_seq2seq import SpeechSeq2Seq

_NEMO_RENAMES = {
    "pre_encode.conv.": "subsampling.layers.",
    "pre_encode.out.": "subsampling.linear.",
    ".linear_q.": ".q_proj.",
    ".linear_k.": ".k_proj.",
    ".linear_v.": ".v_proj.",
    ".linear_out.": ".out_proj.",
    ".linear_pos.": ".relative_k_proj.",
    ".pos_bias_": ".bias_",
    ".batch_norm.": ".norm.",
    "encoder_decoder_proj.": "encoder.proj.",
    "transf_decoder._embedding.token_embedding.": "embed_tokens.",
    "transf_decoder._embedding.position_embedding.pos_enc": "pos_emb.weight",
    "transf_decoder._embedding.layer_norm.": "embedding_layernorm.",
    "transf_decoder._decoder.final_layer_norm.": "norm.",
    "transf_decoder._decoder.": "",
    ".first_sub_layer.": ".self_attn.",
    ".second_sub_layer.": ".encoder_attn.",
    ".third_sub_layer.dense_in.": ".fc1.",
    ".third_sub_layer.dense_out.": ".fc2.",
    ".query_net.": ".q_proj.",
    ".key_net.": ".k_proj.",
    ".value_net.": ".v_proj.",
    ".out_projection.": ".out_proj.",
    ".layer_norm_1.": ".self_attn_layer_norm.",
    ".layer_norm_2.": ".encoder_attn_layer_norm.",
    ".layer_norm_3.": ".final_layer_norm.",
    "log_softmax.mlp.layer0.": "lm_head.",
}
_TRANSFORMERS_RENAMES = {
    "decoder.proj.": "encoder.proj.",
    "decoder.": "",
    ".o_proj.": ".out_proj.",
    ".mlp.": ".",
    ".input_layernorm.": ".self_attn_layer_norm.",
    ".post_attention_layernorm.": ".encoder_attn_layer_norm.",
    ".final_layernorm.": ".final_layer_norm.",
    "proj_out.": "lm_head.",
}
_POINTWISE_WEIGHTS = (
    "pointwise_conv1.weight",
    "pointwise_conv2.weight",
    "subsampling.layers.3.weight",
    "subsampling.layers.6.weight",
)
"""Convolutions of width 1, which are linear layers here."""
_DEPTHWISE_WEIGHTS = (
    "depthwise_conv.weight",
    "subsampling.layers.0.weight",
    "subsampling.layers.2.weight",
    "subsampling.layers.5.weight",
)
"""They are held as [taps, channels], so that a GPU reads them as it does their inputs."""


class CohereAsr(SpeechSeq2Seq):
    """Its cross-attention has as many keys as the request's clip has frames."""

    defaults: ClassVar = {
        "vocab_size": 16384,
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": None,
        "head_dim": None,
        "intermediate_size": 4096,
        "hidden_act": "relu",
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "decoder_start_token_id": None,
        "bos_token_id": 4,
        "eos_token_id": 3,
        "max_audio_clip_s": 35,
        "supported_languages": None,
        "encoder_config": None,
        "encoder": None,
        "transf_decoder": None,
    }
    supported: ClassVar = {**PLAIN_DECODER, "attention_bias": (True,)}
    renames: ClassVar = _NEMO_RENAMES | _TRANSFORMERS_RENAMES
    ignored_weights = (".num_batches_tracked", "featurizer.fb", "featurizer.window")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        num_heads = config.num_attention_heads
        head_dim = size // num_heads
        self.embed_tokens = Embedding(config.vocab_size, size)
        self.pos_emb = Embedding(config.max_position_embeddings, size)
        self.embedding_layernorm = LayerNorm(size)
        self.encoder = Conformer(config)
        self.layers = nn.ModuleList(
            TransformerLayer(
                size,
                config.intermediate_size,
                activation(config.hidden_act),
                Attention(num_heads, num_heads, head_dim),
                CrossAttention(num_heads, head_dim, self.encoder.max_frames, is_varlen=True),
            )
            for _ in range(config.num_hidden_layers)
        )
        self.norm = LayerNorm(size)
        self.lm_head = Linear(size, config.vocab_size, bias=True)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.embed_tokens.weight

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        config = super().read_config(ModelConfig(decoder_fields(config)))
        check_heads(config)
        return ModelConfig(config.fields | {"encoder_config": encoder_fields(config)})

    @staticmethod
    def start_token(generation: dict[str, Any], config: ModelConfig) -> int:
        """Without a start token, transformers takes BOS."""
        name = "decoder_start_token_id"
        bos = generation.get("bos_token_id", config.get("bos_token_id"))
        stated = generation.get(name, config.get(name, bos))
        return checks.integer(f"the checkpoint's {name}", stated, 0, config.vocab_size - 1)

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, weight in super().map_weights(checkpoint_name, tensor):
            if name.endswith(_POINTWISE_WEIGHTS):
                yield name, weight.flatten(1)
            elif name.endswith(_DEPTHWISE_WEIGHTS):
                yield name, weight.flatten(1).T
            else:
                yield name, weight

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = self.embedding_layernorm(self.embed_tokens(tokens) + self.pos_emb(batch.positions))
        for layer in self.layers:
            x = layer(x, batch)
        return self.norm(x)
