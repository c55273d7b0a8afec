"""Linear layers: GEMV, split-K GEMM, dequantization and LoRA, with fused norms and activations."""
