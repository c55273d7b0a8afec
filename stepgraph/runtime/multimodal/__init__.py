"""Multimodal prompts: images, audio and prompt embeddings."""
