"""Whisper: the model, its log-mel spectrogram and its decoder prompt."""
