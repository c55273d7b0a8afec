"""Adapters that PEFT writes, and what PEFT computes with them."""

import functools
import warnings

import torch

from stepgraph import LoRARequest

BLOCKS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
KINDS = {
    "blocks": {"r": 8, "lora_alpha": 16, "target_modules": BLOCKS},
    "sparse": {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "ends": {"r": 4, "target_modules": ["embed_tokens", "lm_head"]},
    "patterned": {
        "r": 4,
        "target_modules": BLOCKS,
        "rank_pattern": {"down_proj": 20, "layers.1.self_attn.k_proj": 1},
        "alpha_pattern": {r"layers\.[02]\.mlp\..*": 3},
    },
}


def _base(folder):
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")


def save_adapter(base, folder, seed=0, saving=None, **config):
    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        model = get_peft_model(_base(base), LoraConfig(**config))
        generator = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            if "lora_" in name or "modules_to_save" in name:
                weight.data.normal_(0, 0.1, generator=generator)
        model.save_pretrained(folder, **saving or {})
    return LoRARequest(folder.name, 1, folder)


@functools.lru_cache(maxsize=8)
def _with_adapter(base, adapter):
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(_base(base), adapter, torch_device="cpu").eval()


@torch.no_grad()
def error_against(model, output):
    """The largest, over the logprobs of a prompt and its completion."""
    completion = output.outputs[0]
    tokens = torch.tensor([output.prompt_token_ids + completion.token_ids], device=model.device)
    expected = model(tokens).logits[0, :-1].float().log_softmax(-1).cpu()
    parts = [x for x in (output.prompt_logprobs, completion.logprobs) if x is not None]
    ids = torch.cat([torch.tensor(x.token_ids).long() for x in parts])
    ours = torch.cat([torch.tensor(x.logprobs) for x in parts])
    return float((ours - expected[-len(ids) :].gather(1, ids)).abs().max())


def error_against_peft(base, output):
    lora = output.lora_request
    return error_against(_with_adapter(base, lora.lora_path) if lora else _base(base), output)
