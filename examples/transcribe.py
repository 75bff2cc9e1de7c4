"""Transcribes a sound file with Whisper, 30 seconds at a time.

    optimum-cli export onnx -m openai/whisper-tiny --task automatic-speech-recognition-with-past whisper-tiny
    afe compile whisper-tiny -o whisper
    python examples/transcribe.py whisper speech.wav

It reads WAV files of 16-bit samples. `ffmpeg -i speech.mp3 speech.wav` makes one of any other.
"""

import argparse
import sys
import wave
from functools import cache

import numpy as np

import afe

RATE, WINDOW, HOP = 16000, 400, 160
"""Whisper hears this many samples a second, in overlapping windows."""


def read_sound(path: str) -> np.ndarray:
    """The samples, from -1 to 1, of one channel at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise wave.Error(f"its samples have {8 * file.getsampwidth()} bits")
        rate, channels = file.getframerate(), file.getnchannels()
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, channels).mean(1) / 2**15
    count = len(samples) * RATE // rate
    if rate == RATE or not count:
        return samples[:count]
    return np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)


@cache
def mel_filters(bands: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mel, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = [edges[band : band + 3] for band in range(bands)]
    return np.float32([np.interp(frequencies, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def features(samples: np.ndarray, bands: int, frames: int) -> np.ndarray:
    """The logarithms of the sound's power in each band and frame, as the encoder takes them. Silence fills the rest."""
    padded = np.pad(np.pad(np.float32(samples), (0, frames * HOP - len(samples))), WINDOW // 2, "reflect")
    heard = min(frames, (len(samples) + WINDOW) // HOP + 1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:heard]
    power = np.zeros((bands, frames), np.float32)
    power[:, :heard] = (
        mel_filters(bands) @ np.abs(np.fft.rfft(windows * np.float32(np.hanning(WINDOW + 1)[:-1]))).T ** 2
    )
    levels = np.log10(np.maximum(power, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] + 4) / 4


def start_ids(tokenizer: afe.Tokenizer, language: str) -> list[int]:
    """The tokens that ask for a transcript without times."""
    names = ["startoftranscript", language, "transcribe", "notimestamps"]
    ids = tokenizer.encode("".join(f"<|{name}|>" for name in names), plain=True)
    if len(ids) != len(names):
        raise afe.AfeError(f"the model does not know the language {language!r}: give a code such as en or de")
    return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", help="what `afe compile` made of Whisper's folder")
    parser.add_argument("sound", help="a .wav file")
    parser.add_argument("--language", default="en", help="that of the speech (default: en)")
    args = parser.parse_args()
    try:
        samples, model = read_sound(args.sound), afe.load(args.package)
        if "encode" not in model.entries:
            sys.exit(f"{args.package} has no encoder: compile Whisper's folder")
        tokenizer, (heard,) = afe.Tokenizer(model), model.entries["encode"].inputs
        prompt, (_, bands, frames) = start_ids(tokenizer, args.language), heard.shape
        for start in range(0, len(samples), frames * HOP):
            source = {heard.name: features(samples[start : start + frames * HOP], bands, frames)}
            for piece in tokenizer.stream(afe.generate(model, prompt, source=source)):
                print(piece, end="", flush=True)
        print()
    except (wave.Error, EOFError) as error:
        sys.exit(f"{args.sound} is not a WAV file of 16-bit samples: {error}")
    except (afe.AfeError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
