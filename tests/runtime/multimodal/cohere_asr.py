"""A small seeded Cohere ASR, in each layout of its checkpoints, and transformers' results."""

import functools
import importlib
import json
import re
import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import TEXT, VOCAB_SIZE, randomized
from tests.runtime.multimodal.checkpoints import SAMPLE_RATE, _error, rewrite

MAX_SECONDS = 6
"""75 frames: more than a tile of the kernels, and no whole number of blocks."""
_SPECIAL_TOKENS = [
    *("<unk>", "<|nospeech|>", "<pad>", "<|endoftext|>", "<|startoftranscript|>", "<|pnc|>"),
    *("<|nopnc|>", "<|startofcontext|>", "<|noitn|>", "<|notimestamp|>", "<|nodiarize|>"),
    *("<|emo:undefined|>", "<|en|>", "<|de|>", "<|ja|>"),
]
_NEMO_CONFIG = {
    "architectures": ["CohereAsrForConditionalGeneration"],
    "auto_map": {"AutoConfig": "configuration_cohere_asr.CohereAsrConfig"},
    "model_type": "cohere_asr",
    "is_encoder_decoder": True,
    "vocab_size": VOCAB_SIZE,
    "max_audio_clip_s": MAX_SECONDS,
    "supported_languages": ["en", "de", "ja"],
    "encoder": {
        "d_model": 48, "n_layers": 2, "n_heads": 2, "ff_expansion_factor": 2, "feat_in": 128,
        "conv_kernel_size": 9, "conv_context_size": None, "conv_norm_type": "batch_norm",
        "subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 8,
        "self_attention_model": "rel_pos", "att_context_size": [-1, -1], "xscaling": False,
    },
    "transf_decoder": {
        "config_dict": {
            "hidden_size": 64, "inner_size": 96, "num_attention_heads": 2, "num_layers": 2,
            "hidden_act": "relu", "max_sequence_length": 96, "pre_ln": True, "vocab_size": "None",
        },
    },
}  # fmt: skip


def feature_extractor(**settings):
    """transformers' own, but for librosa's mel filters, which one slow test compares with."""
    from transformers.audio_utils import mel_filter_bank

    # Without librosa, its package has only a placeholder under this name.
    module = importlib.import_module("transformers.models.cohere_asr.feature_extraction_cohere_asr")

    def mel(sr, n_fft, n_mels, fmin, fmax, norm):
        return mel_filter_bank(1 + n_fft // 2, n_mels, fmin, fmax, sr, norm, "slaney").T

    with mock.patch.object(module, "librosa", create=True) as librosa:
        librosa.filters.mel = mel
        return module.CohereAsrFeatureExtractor(**{"max_audio_clip_s": MAX_SECONDS} | settings)


@functools.cache
def processor():
    from tokenizers import SentencePieceBPETokenizer
    from transformers import PreTrainedTokenizerFast
    from transformers.models.cohere_asr.processing_cohere_asr import CohereAsrProcessor

    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator([TEXT], 400, 1, _SPECIAL_TOKENS, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>", unk_token="<unk>"
    )
    return CohereAsrProcessor(feature_extractor(), tokenizer)


def prompt_ids(language="en", punctuation=True):
    return processor().get_decoder_prompt_ids(language, punctuation)


def save_cohere_asr(folder, seed=0, original_format=True, encoder=(), **decoder):
    """As transformers saves it: with NeMo's weight names, or without `original_format` its own."""
    from transformers import CohereAsrConfig, CohereAsrForConditionalGeneration

    config = CohereAsrConfig(
        encoder_config={
            "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
            "intermediate_size": 96, "subsampling_conv_channels": 8, **dict(encoder),
        },
        vocab_size=VOCAB_SIZE, hidden_size=64, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=96, max_position_embeddings=96, max_audio_clip_s=MAX_SECONDS, **decoder,
    )  # fmt: skip
    model = randomized(CohereAsrForConditionalGeneration(config), seed)
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.3, generator=generator)
            module.running_var.uniform_(0.05, 2, generator=generator)
    # Or the biases would drown the audio, and every frame would look alike to the decoder.
    for name, weight in model.named_parameters():
        if re.search(r"(subsampling\.layers\.\d|encoder_attn\.q_proj)\.weight", name):
            weight.data *= 3
    model.generation_config.decoder_start_token_id = prompt_ids()[0]
    model.generation_config._from_model_config = False
    model.save_pretrained(folder, save_original_format=original_format)
    processor().save_pretrained(folder)
    return folder


def as_published(source, folder):
    """Only NeMo's config, weights without a prefix, and classes in code that we must not need."""
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(_NEMO_CONFIG))
    weights = load_file(source / "model.safetensors")
    weights = {re.sub(r"^model\.", "", name): weight for name, weight in weights.items()}
    assert {name.split(".")[0] for name in weights} == {
        *("encoder", "encoder_decoder_proj", "transf_decoder", "log_softmax")
    }
    weights["preprocessor.featurizer.fb"] = torch.zeros(1, 128, 257)
    weights["preprocessor.featurizer.window"] = torch.zeros(400)
    save_file(weights, folder / "model.safetensors")
    (folder / "processor_config.json").write_text('{"processor_class": "CohereAsrProcessor"}')
    settings = {"feature_size": 128, "n_window_size": 400, "n_window_stride": 160, "dither": 1e-5}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    rewrite(
        folder / "tokenizer_config.json",
        tokenizer_class="CohereAsrTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_cohere_asr.CohereAsrTokenizer", None]},
    )
    return folder


@functools.lru_cache(maxsize=2)
def reference_model(folder):
    from transformers import CohereAsrForConditionalGeneration

    return CohereAsrForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()


def features_of(samples, extractor=None):
    extractor = extractor or processor().feature_extractor
    inputs = extractor(
        samples, sampling_rate=SAMPLE_RATE, return_attention_mask=True, return_tensors="pt"
    )
    return {"input_features": inputs.input_features, "attention_mask": inputs.attention_mask}


@torch.no_grad()
def logprob_error(folder, samples, output):
    model, features = reference_model(folder), features_of(samples)
    return _error(output, lambda ids: model(**features, decoder_input_ids=ids).logits)


def reference_tokens(folder, samples, ids, max_tokens):
    """What transformers' `generate` adds to `ids`, greedily."""
    generated = reference_model(folder).generate(
        **features_of(samples), decoder_input_ids=torch.tensor([ids]), max_new_tokens=max_tokens
    )
    return generated[0, len(ids) :].tolist()
