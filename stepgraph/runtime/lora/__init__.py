"""LoRA: reading PEFT adapters, and the LoRA variant of the model, whose layers apply them."""
