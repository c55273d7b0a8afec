"""Small seeded models of speech, images and embeddings, as their own libraries save them."""

import copy
import functools
import json

import numpy as np
import torch

from stepgraph.models.families.vision_language import Idefics3, Llava
from tests.checkpoints import BOS, EOS, VOCAB_SIZE, randomized, tokenizer

SAMPLE_RATE = 16000
START = 5
_TEXT = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "max_position_embeddings": 256, "bos_token_id": BOS,
    "eos_token_id": EOS, "pad_token_id": EOS,
}  # fmt: skip
_TOWER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 48, "patch_size": 8,
}  # fmt: skip
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}[assistant]"
)


def save_whisper(folder, seed=0):
    """Its window is two seconds, or 100 frames, which do not fill their last block."""
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    stacks = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    config = WhisperConfig(
        vocab_size=VOCAB_SIZE, d_model=64, max_source_positions=100, max_target_positions=96,
        decoder_start_token_id=START, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=EOS,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in stacks.items()},
    )  # fmt: skip
    model = randomized(WhisperForConditionalGeneration(config), seed)
    for part in (model, tokenizer(), WhisperFeatureExtractor(chunk_length=2)):
        part.save_pretrained(folder)
    return folder


def save_vision(family, folder, seed=0):
    import transformers as library
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    text_tokenizer, text = copy.deepcopy(tokenizer()), _TEXT | {"num_key_value_heads": 2}
    if family == "llava with siglip":
        text_tokenizer.add_tokens(["<image>"], special_tokens=True)
        images = library.SiglipImageProcessorPil(size={"height": 48, "width": 48})
        processor = library.LlavaProcessor(images, text_tokenizer, 8, "full", _TEMPLATE)
        config = library.LlavaConfig(
            text_config=text, vision_config=_TOWER | {"model_type": "siglip_vision_model"},
            image_token_index=processor.image_token_id, vision_feature_layer=[0, -1],
            vision_feature_select_strategy="full",
        )  # fmt: skip
        model = library.LlavaForConditionalGeneration(config)
    elif family == "llava":
        text_tokenizer.add_tokens(["<image>"], special_tokens=True)
        images = library.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size=48)
        processor = library.LlavaProcessor(
            images, text_tokenizer, 8, "default", _TEMPLATE, num_additional_image_tokens=1
        )
        config = library.LlavaConfig(
            text_config=text | {"model_type": "qwen2"}, vision_config=dict(_TOWER),
            image_token_index=processor.image_token_id,
        )  # fmt: skip
        model = library.LlavaForConditionalGeneration(config)
    else:
        tile_tokens = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        text_tokenizer.add_tokens(["<global-img>", *tile_tokens], special_tokens=True)
        images = Idefics3ImageProcessorPil(
            size={"longest_edge": 96}, max_image_size={"longest_edge": 48}
        )
        processor = library.Idefics3Processor(images, text_tokenizer, 9, _TEMPLATE)
        config = library.Idefics3Config(
            text_config=text, vision_config=dict(_TOWER), image_token_id=processor.image_token_id,
            pad_token_id=EOS,
        )  # fmt: skip
        model = library.Idefics3ForConditionalGeneration(config)
    for part in (randomized(model, seed), processor):
        part.save_pretrained(folder)
    return folder


def save_embedder(family, folder, modes="mean", normalize=True, seed=0, **saving):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
    from transformers import AutoConfig, AutoModel

    own = {
        "distilbert": {"hidden_dim": 96},
        "qwen3": {"num_key_value_heads": 2, "head_dim": 32},
        "olmo2": {"num_key_value_heads": 2},
    }
    config = AutoConfig.for_model(family, **_TEXT | own.get(family, {}))
    text_tokenizer = copy.deepcopy(tokenizer())
    text_tokenizer.pad_token, text_tokenizer.chat_template = text_tokenizer.eos_token, None
    for part in (randomized(AutoModel.from_config(config), seed), text_tokenizer):
        part.save_pretrained(folder / "bare")
    modules = [Transformer(str(folder / "bare"), max_seq_length=100), Pooling(64, modes)]
    model = SentenceTransformer(modules=modules + [Normalize()] * normalize, device="cpu", **saving)
    model.save(str(folder), create_model_card=False)
    return folder


def rewrite(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def sound(seconds, seed=0, rate=SAMPLE_RATE):
    """A few tones that swell and fade, all far below any rate's limit."""
    tones = np.random.default_rng(seed).uniform([100, 1], [3000, 6], (5, 2))
    time = np.arange(int(seconds * rate)) / rate
    waves = (np.sin(2 * np.pi * pitch * time) * np.sin(swell * time) for pitch, swell in tones)
    return (sum(waves) / 6).astype(np.float32)


def picture(width=70, height=50, seed=0):
    from PIL import Image

    patches = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height))


@functools.lru_cache(maxsize=2)
def reference(folder):
    """transformers' model and its processor."""
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)
    if "Whisper" in name:
        return model.eval(), transformers.AutoFeatureExtractor.from_pretrained(folder)
    return model.eval(), (Idefics3 if "Idefics3" in name else Llava).load_processor(str(folder))


@torch.no_grad()
def audio_logprob_error(folder, samples, output):
    model, extractor = reference(folder)
    features = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    return _error(output, lambda ids: model(features, decoder_input_ids=ids).logits)


@torch.no_grad()
def image_logprob_error(folder, images, output, model=None, **options):
    plain, processor = reference(folder)
    inputs = processor(text=output.prompt, images=images or None, return_tensors="pt", **options)
    assert inputs.input_ids[0].tolist() == output.prompt_token_ids
    pixels = {name: x for name, x in inputs.items() if name.startswith("pixel_")}
    return _error(output, lambda ids: (model or plain)(input_ids=ids, **pixels).logits)


def _error(output, logits_of):
    errors = []
    for completion in output.outputs:
        logits = logits_of(torch.tensor([output.prompt_token_ids + completion.token_ids[:-1]]))
        expected = logits[0, -len(completion.token_ids) :].log_softmax(-1)
        ids = torch.tensor(completion.logprobs.token_ids).long()
        errors.append((expected.gather(1, ids) - torch.tensor(completion.logprobs.logprobs)).abs())
    return float(torch.cat(errors).max())
