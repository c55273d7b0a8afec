"""Seeded random checkpoints in published shapes, so that every engine runs the same weights."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SHAPES = Path(__file__).parents[1] / "shapes"


def shape_names() -> list[str]:
    return sorted(path.name for path in SHAPES.iterdir())


def shape_config(shape: str) -> dict:
    """Of a vision-language model, its language model's."""
    config = json.loads((SHAPES / shape / "config.json").read_text())
    return config.get("text_config", config)


def random_checkpoint(shape: str) -> Path:
    """A subprocess writes it, so that importing torch still counts in the caller's start-up."""
    folder = Path(tempfile.gettempdir(), f"stepgraph-bench-{shape}")
    if not folder.exists():
        subprocess.run([sys.executable, "-P", __file__, SHAPES / shape, folder], check=True)
    return folder


def random_adapters(shape: str, count: int, rank: int) -> list[Path]:
    """LoRA adapters saved by PEFT, on every linear layer of the decoder blocks."""
    folder = Path(tempfile.gettempdir(), f"stepgraph-bench-{shape}-{count}-adapters-{rank}")
    if not folder.exists():
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        config = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(
            AutoModelForCausalLM.from_pretrained(random_checkpoint(shape)), config
        )
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        for index in range(count):
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data.normal_(0, 0.01)
            model.save_pretrained(unfinished / str(index))
        unfinished.rename(folder)
    return sorted(folder.iterdir())


def _write(shape: Path, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(shape)
    has_vision = hasattr(config, "vision_config")
    model_class = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = model_class.from_config(config, dtype=config.get_text_config().dtype)
    unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
    model.save_pretrained(unfinished, max_shard_size="4GB")
    # The config too, since older engines cannot read a newer layout.
    shutil.copytree(shape, unfinished, dirs_exist_ok=True)
    unfinished.rename(folder)


if __name__ == "__main__":
    _write(*map(Path, sys.argv[1:]))
