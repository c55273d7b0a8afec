"""Which model and tokenizer are loaded, and in what form."""

import dataclasses
import os
from typing import Annotated, Any

from stepgraph.config import checks
from stepgraph.config.fields import argument_group, one_of
from stepgraph.config.hub import HubAccess

QUANTIZATIONS = (
    "fp8",
    "fbgemm_fp8",
    "deepseek_v4_fp8",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "auto-round",
    "modelopt",
    "mxfp4",
    "gpt_oss_mxfp4",
)
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _dtype(name: str, value: Any) -> str:
    """Takes a `torch.dtype` too, without importing torch."""
    spelled = str(value).removeprefix("torch.")
    spelled = _DTYPE_ALIASES.get(spelled, spelled)
    return checks.choice(name, spelled, ("auto", "bfloat16", "float16", "float32"))


def _token(name: str, value: Any) -> str | bool:
    if not isinstance(value, str | bool):  # the message must not show what may be a secret
        raise ValueError(f"{name} must be a string, True or False")
    return value


@argument_group
class ModelArguments:
    """Model and tokenizer"""

    model: Annotated[str, checks.path, "A Hugging Face name or a folder."]
    tokenizer: Annotated[
        str | None,
        checks.path,
        "The name or folder that the tokenizer comes from; by default the model's.",
    ] = None
    tokenizer_mode: Annotated[
        str,
        one_of("auto", "hf", "slow", "deepseek_v32", "deepseek_v4"),
        "All give the same tokenizer. 'deepseek_v32' and 'deepseek_v4' choose a chat template.",
    ] = "auto"
    revision: Annotated[
        str | None, checks.text, "The branch, tag or commit of a model on the hub; by default main."
    ] = None
    tokenizer_revision: Annotated[
        str | None,
        checks.text,
        "The branch, tag or commit of the tokenizer; by default the model's.",
    ] = None
    trust_remote_code: Annotated[bool, checks.flag, "Let a checkpoint's tokenizer code run."] = (
        False
    )
    skip_tokenizer_init: Annotated[
        bool, checks.flag, "Load no tokenizer: token ids go in and come out."
    ] = False
    dtype: Annotated[
        str,
        _dtype,
        "'bfloat16', 'float16' or 'float32'. 'auto' is 16-bit on a GPU, and float32 on a CPU.",
    ] = "auto"
    quantization: Annotated[
        str | None,
        one_of(*QUANTIZATIONS),
        "'fp8' quantizes the weights while loading; by default the checkpoint decides.",
    ] = None
    quantize_activations: Annotated[
        bool | None,
        checks.flag,
        "True is W8A8 and False is weight-only; by default the scheme decides, where it can run.",
    ] = None
    model_impl: Annotated[
        str,
        one_of("auto", "stepgraph", "vllm", "transformers"),
        "Whose model code runs: 'stepgraph' (or 'vllm') for ours, or 'transformers'.",
    ] = "auto"
    load_format: Annotated[
        str,
        one_of("auto", "safetensors", "pt", "dummy"),
        "The weight files to read: 'safetensors' or 'pt'. 'dummy' makes random weights.",
    ] = "auto"
    hf_overrides: Annotated[
        dict[str, Any], checks.mapping, "Fields that replace those of the checkpoint's config.json."
    ] = dataclasses.field(default_factory=dict)
    download_dir: Annotated[
        str | None, checks.path, "The folder for downloads; by default Hugging Face's cache."
    ] = None
    hf_token: Annotated[
        str | bool | None,
        _token,
        "The token for the hub, or False for none; by default the one that you logged in with.",
    ] = dataclasses.field(default=None, repr=False)

    @property
    def hub_access(self) -> HubAccess:
        folder = self.download_dir and os.path.realpath(os.path.expanduser(self.download_dir))
        return HubAccess(folder, self.hf_token)
