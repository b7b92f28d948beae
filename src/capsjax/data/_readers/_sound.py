"""Recordings, through soundfile."""

from pathlib import Path

import numpy as np

from capsjax.data._readers._header import Header, Opening, ReadOptions

_LEAST_RATE, _MOST_RATE = 100, 1_000_000


def read_sound(path: Path, wanted: ReadOptions) -> Opening:
    """A recording from -1 to 1, as the mean of its channels."""
    import soundfile
    import soxr

    with soundfile.SoundFile(path) as file:
        if not file.frames:
            raise ValueError("it is empty")
        if not _LEAST_RATE <= file.samplerate <= _MOST_RATE:
            raise ValueError(
                f"its sample rate is {file.samplerate:,} Hz, and the limits are {_LEAST_RATE} and "
                f"{_MOST_RATE:,}"
            )

        def decode() -> np.ndarray:
            samples = file.read(file.frames, "float32", always_2d=True, fill_value=0)
            # A channel of opposite polarity would cancel the first, so it is inverted.
            signs = np.where(samples[:, 0] @ samples < 0, np.float32(-1), np.float32(1))
            samples = (samples * signs).mean(1, keepdims=True)
            if wanted.sample_rate in (None, file.samplerate):
                return samples
            return soxr.resample(samples, file.samplerate, wanted.sample_rate)

        yield Header((file.frames, file.channels), sample_rate=file.samplerate), decode
