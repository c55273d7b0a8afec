"""Finding where a clip's sound starts, since a model invents words for audio that has none.

Silence here is any steady sound: hiss, hum, a tone, or zeros. Speech changes its power in some band
of frequencies within a second, even under noise that is as loud.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stepgraph.transcription.cutting import SILENT_POWER, Clip

_BAND_EDGES = (200, 700, 1500, 3000, 6000)  # Hz
_HOP_SECONDS = 0.016
_NUM_SMOOTHED_FRAMES = 16
_MAX_STEADY_RATIO = 2.5
"""Between a band's highest and lowest power. By chance, 30 s of noise reach about 2."""
_MIN_SILENCE_SECONDS = 1.0
"""A shorter one stays. Whisper's first timestamp can be no later, so a longer one must go."""
_LEAD_IN_SECONDS = 0.2


def without_leading_silence(clip: Clip) -> Clip | None:
    """None if it is all silence."""
    if clip.seconds < 2 * _NUM_SMOOTHED_FRAMES * _HOP_SECONDS:  # too short to show a change
        return clip if clip.samples.var() > SILENT_POWER else None
    beginning, _ = clip.split(round(_MIN_SILENCE_SECONDS * clip.rate))
    if _first_change(beginning) is not None:  # the usual case, for which the rest need not be read
        return clip
    seconds = _first_change(clip)
    if seconds is None:
        return None
    return clip.split(round(max(seconds - _LEAD_IN_SECONDS, 0) * clip.rate))[1]


def _first_change(clip: Clip) -> float | None:
    """The time until which the power in every band is steady. None if it is to the end."""
    hop = round(_HOP_SECONDS * clip.rate)
    window = np.hanning(2 * hop).astype(np.float32)
    frames = sliding_window_view(clip.samples, len(window))[::hop]
    spectra = np.fft.rfft(frames * window)
    # Scaled so that the sum over all frequencies is the samples' power.
    power = (spectra.real**2 + spectra.imag**2) / (hop * np.square(window).sum())
    edges = np.searchsorted(np.fft.rfftfreq(len(window), 1 / clip.rate), _BAND_EDGES)
    bands = np.add.reduceat(power[:, : edges[-1]], edges[:-1], axis=1)  # [frames, bands]
    smoothed = sliding_window_view(bands, _NUM_SMOOTHED_FRAMES, axis=0).mean(-1)
    # Beside a loud tone, the other bands hold only its leakage, which may waver.
    floor = max(SILENT_POWER, 1e-4 * smoothed.sum(1).min())
    smoothed = np.maximum(smoothed, floor)
    ratios = np.maximum.accumulate(smoothed) / np.minimum.accumulate(smoothed)
    (changed,) = (ratios.max(1) > _MAX_STEADY_RATIO).nonzero()
    return changed[0] * _HOP_SECONDS if len(changed) else None
