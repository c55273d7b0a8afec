"""From logits to tokens: penalties and masks, top-k and top-p, Gumbel-max sampling and logprobs."""
