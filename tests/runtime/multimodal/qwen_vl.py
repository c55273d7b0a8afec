"""Small seeded Qwen models with vision towers, in their published layouts, and their oracle."""

import copy
import functools
import json

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import BOS, EOS, VOCAB_SIZE, randomized, tokenizer

IMAGE = "<|image_pad|>"
PATCH_SIZE = 4
_TEXT = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "bos_token_id": BOS, "eos_token_id": EOS,
}  # fmt: skip
_TOWER = {
    "depth": 3, "hidden_size": 48, "intermediate_size": 44, "num_heads": 2, "out_hidden_size": 64,
    "patch_size": PATCH_SIZE,
}  # fmt: skip
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_GDN = {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}  # fmt: skip
_TABLE = {"num_position_embeddings": 25}
_DEEPSTACK = _TABLE | {"deepstack_visual_indexes": [0, 2]}
_HEAD_OF_72 = {"hidden_size": 72, "num_heads": 1}  # as published, which has a kernel of its own


def _rope(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"rope_parameters": rope | more}


_QWEN3 = {"head_dim": 32} | _rope([6, 5, 5], mrope_interleaved=True)
_QWEN35 = {"head_dim": 32} | _GDN | _rope([4, 2, 2], partial_rotary_factor=0.5)
FAMILIES = {
    "qwen2_5_vl": (_rope([2, 3, 3]), {"window_size": 24, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (_QWEN3, _DEEPSTACK),
    "qwen3_vl_moe": (_QWEN3 | _EXPERTS, _DEEPSTACK),
    "qwen3_5": (_QWEN35, _TABLE | _HEAD_OF_72),
    "qwen3_5_moe": (_QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 32}, _TABLE),
}
PROCESSOR = {
    "size": {"shortest_edge": 256, "longest_edge": 4096},
    "patch_size": PATCH_SIZE,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.2, 0.3, 0.4],
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '[" + IMAGE + "]' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
)


def save_qwen_vl(family, folder, seed=0):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text_tokenizer = copy.deepcopy(tokenizer())
    text_tokenizer.add_tokens([IMAGE], special_tokens=True)
    text, tower = copy.deepcopy(FAMILIES[family])
    config = AutoConfig.for_model(
        family,
        text_config=_TEXT | text,
        vision_config=_TOWER | tower,
        image_token_id=text_tokenizer.convert_tokens_to_ids(IMAGE),
        tie_word_embeddings=False,
    )
    model = randomized(AutoModelForImageTextToText.from_config(config), seed)
    model.save_pretrained(folder, save_original_format=family == "qwen2_5_vl")
    text_tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE}))

    weights = load_file(folder / "model.safetensors")
    if family == "qwen2_5_vl":
        assert "visual.merger.ln_q.weight" in weights
        _flatten_config(folder / "config.json")
    for name, weight in weights.items():
        if family == "qwen3_vl_moe" and ".experts." in name:  # [experts, inputs, outputs]
            weights[name] = weight.transpose(1, 2).contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def prompt_with(*images, before="The tide", **fields):
    text = before + "".join(f" {IMAGE} went out {index}" for index in range(len(images)))
    return {"prompt": text, "multi_modal_data": {"image": list(images)}, **fields}


def _flatten_config(path):
    """As transformers 4.41 wrote it."""
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    config |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    path.write_text(json.dumps(text | config))


@functools.lru_cache(maxsize=2)
def reference(folder):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def reference_pixels(images, **options):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(**copy.deepcopy(PROCESSOR) | options)
    return dict(processor(images, return_tensors="pt"))


@torch.no_grad()
def logprob_error(folder, images, output, model=None, **options):
    """The largest difference between the output's logprobs and transformers'."""
    model = model or reference(folder)
    inputs = reference_pixels(images, **options) if images else {}
    prompt = torch.tensor([output.prompt_token_ids])
    is_image = (prompt == model.config.image_token_id) & bool(images)
    errors = []
    for completion in output.outputs:
        answer = torch.tensor([completion.token_ids[:-1]], dtype=torch.long)
        # An answer may hold the image token, which transformers would take for a placeholder.
        answer_is_image = answer == model.config.image_token_id
        length = (
            int(answer_is_image[0].int().argmax()) if answer_is_image.any() else answer.shape[1]
        )
        tokens = torch.cat([prompt, answer[:, :length]], 1)
        types = torch.nn.functional.pad(is_image.int(), (0, length))
        model.model.rope_deltas = None
        logits = model(input_ids=tokens, mm_token_type_ids=types, **inputs).logits
        expected = logits[0, prompt.shape[1] - 1 :].log_softmax(-1)
        ids = torch.tensor(completion.logprobs.token_ids).long()[: length + 1]
        actual = torch.tensor(completion.logprobs.logprobs)[: length + 1]
        errors.append((expected.gather(1, ids) - actual).abs())
    return float(torch.cat(errors).max())
