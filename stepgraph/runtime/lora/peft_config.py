"""PEFT's adapter_config.json. An option that is not known to be harmless is refused by name."""

import re
from typing import Any

from stepgraph.config import checks

CONFIG_FILE = "adapter_config.json"

APPLIED_OPTIONS = frozenset({
    "peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "ensure_weight_tying",
})  # fmt: skip
HARMLESS_OPTIONS = frozenset({
    # Notes on where the adapter came from.
    "auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type",
    # They only affect training, or how PEFT holds the weights.
    "fan_in_fan_out", "inference_mode", "lora_dropout", "merge_weights", "runtime_config",
    # The saved tensors show their effect, and those are checked.
    "bias", "modules_to_save", "r", "rank_pattern",
    # They only act together with an option that is checked.
    "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
    "megatron_core", "qalora_group_size",
    # Notes on training that Unsloth and ms-swift add.
    "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio", "unsloth_training_method",
})  # fmt: skip
UNSUPPORTED_OPTIONS = frozenset({
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias",
    "megatron_config", "monteclora_config", "target_parameters", "trainable_token_indices",
    "use_bdlora", "use_dora", "use_qalora", "velora_config",
})  # fmt: skip

# Values of init_lora_weights, besides True and False, that leave the base weights as they are.
_PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    """The checked options of one LoRA adapter, and what they mean for each of its layers."""

    def __init__(self, options: dict[str, Any]) -> None:
        checks.choice(f"peft_type in {CONFIG_FILE}", options.get("peft_type", "LORA"), ["LORA"])
        for name, value in options.items():
            _check_option(name, value)
        _check_initialization(options.get("init_lora_weights"))
        self._options = options
        self.use_rslora = bool(options.get("use_rslora"))

    def alpha(self, path: str) -> float:
        patterns = checks.mapping("alpha_pattern", self._options.get("alpha_pattern") or {})
        for pattern, alpha in patterns.items():
            if _fullmatch("alpha_pattern", rf"(.*\.)?({pattern})", path):
                return checks.number("a value of alpha_pattern", alpha, -1e30)
        return checks.number("lora_alpha", self._options.get("lora_alpha", 8), -1e30)

    def require_targeted(self, path: str) -> None:
        """PEFT would drop the matrices of a layer that its options do not select."""
        if option := self._option_that_leaves_out(path):
            raise ValueError(
                f"it has matrices for {path}, which {option} in {CONFIG_FILE} leaves out; "
                "correct that option, or remove the matrices"
            )

    def _option_that_leaves_out(self, path: str) -> str | None:
        options = self._options
        if options.get("exclude_modules") and self._selects("exclude_modules", path):
            return "exclude_modules"
        targets = options.get("target_modules")
        if targets is None or targets == "all-linear":
            return None
        # PEFT takes a tied head out of target_modules, and still adapts it.
        if options.get("ensure_weight_tying") and path.rpartition(".")[2] == "lm_head":
            return None
        if not self._selects("target_modules", path):
            return "target_modules"
        named_by_suffix = not isinstance(targets, str) and path not in targets
        if named_by_suffix and not self._in_transformed_layer(path):
            return "layers_to_transform"
        return None

    def _selects(self, option: str, path: str) -> bool:
        """The option is a regular expression, or a list of paths and their suffixes."""
        selection = self._options[option]
        if isinstance(selection, str):
            return _fullmatch(option, selection, path) is not None
        names = checks.listed(option, selection)
        return any(path == name or path.endswith(f".{name}") for name in names)

    def _in_transformed_layer(self, path: str) -> bool:
        layers = self._options.get("layers_to_transform")
        if layers is None or layers == []:
            return True
        if isinstance(layers, int):
            layers = [layers]
        containers = self._options.get("layers_pattern") or [r"[^.]*"]
        if isinstance(containers, str):
            containers = [containers]
        for container in checks.listed("layers_pattern", containers):
            pattern = rf"(?:.*?\.)??{container}\.(?P<layer>\d+)\..*"
            if match := _fullmatch("layers_pattern", pattern, path):
                return int(match["layer"]) in checks.listed("layers_to_transform", layers)
        return False


def _check_option(name: str, value: Any) -> None:
    # PEFT writes every option, so those of a newer version are present even when they are off.
    is_off = value is None or value is False or value == []
    if is_off or name in APPLIED_OPTIONS or name in HARMLESS_OPTIONS:
        return
    if name in UNSUPPORTED_OPTIONS:
        raise ValueError(f"{name} is not supported; merge the adapter into its base model")
    raise ValueError(
        f"{name} in {CONFIG_FILE} is an unknown option; merge the adapter into its base model, "
        "or remove the option if it does not change what the adapter computes"
    )


def _check_initialization(method: Any) -> None:
    if method is None or isinstance(method, bool):
        return
    if str(method).lower() not in _PLAIN_INITIALIZATIONS:
        raise ValueError(
            f"init_lora_weights={method!r} changes the base model too, or is not known to leave it "
            "alone; save the adapter with PEFT's path_initial_model_for_weight_conversion, or "
            "merge it into its base model"
        )


def _fullmatch(option: str, pattern: str, path: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, path)
    except re.error as error:
        raise ValueError(f"{option} holds an invalid regular expression: {error}") from None
