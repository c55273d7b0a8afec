"""Cohere ASR: the model, its config, its conformer encoder, its spectrogram and its prompt."""
