"""From logits to tokens and logprobs, on the device."""
