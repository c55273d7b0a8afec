"""Mixture of experts (MoE): routing, and the experts' grouped GEMMs."""
