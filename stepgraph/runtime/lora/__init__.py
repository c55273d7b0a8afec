"""LoRA: reading PEFT's adapters, and a twin of the model whose layers apply them."""
