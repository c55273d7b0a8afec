"""Recurrent layers: the causal convolution, gated delta net, and Mamba's state-space scans."""
