"""Has espeak-ng, a speech synthesizer, say the keywords and other words, and writes them as WAV files.

    python examples/keywords/speak.py build/keywords

No person speaks here, so a model that learns from these files shows the tools and will not understand you.
For that, train on recordings, such as the Speech Commands data set, which has the same layout of folders.
"""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly

RATE = 16000
KEYWORDS = ["go", "no", "stop", "yes"]
OTHER_WORDS = ["bed", "cat", "down", "eight", "house", "left", "light", "one", "please", "six", "tree", "up"]
ACCENTS = ["en-gb", "en-us", "en-gb-scotland", "en-gb-x-rp"]
# The voices and the clips of each keyword. The test's voices are never heard in training.
SETS = {
    "train": (["m1", "m2", "m3", "m5", "m6", "m7", "f1", "f2", "f3", "f5"], 120),
    "test": (["m4", "f4"], 25),
}
SENTENCE = ["yes", "house", "stop", "left", "no", "go"]

rng = np.random.default_rng(0)


def spoken(word: str, voices: list[str]) -> np.ndarray:
    voice, pitch, speed = (
        f"{rng.choice(ACCENTS)}+{rng.choice(voices)}",
        rng.integers(30, 70),
        rng.integers(140, 200),
    )
    command = ["espeak-ng", "--stdout", "-v", voice, "-p", str(pitch), "-s", str(speed), word]
    sound, rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    loud = np.flatnonzero(abs(sound) > 0.01)
    return resample_poly(sound[loud[0] : loud[-1]], RATE, rate)[: RATE * 3 // 4] * rng.uniform(0.2, 0.9)


def in_noise(word: np.ndarray, start: int, length: int = RATE) -> np.ndarray:
    """The word may begin before the clip, or end after it."""
    placed = np.pad(word, (RATE + start, RATE + length))[RATE : RATE + length]
    return placed + rng.normal(0, 10 ** rng.uniform(-3, -2), length)


def whole(word: np.ndarray) -> np.ndarray:
    return in_noise(word, rng.integers(RATE - len(word)))


def other(voices: list[str]) -> np.ndarray:
    """Another word, or a scrap of any, as each word is while it enters and leaves the model's window."""
    if rng.random() < 0.5:
        return whole(spoken(rng.choice(OTHER_WORDS), voices))
    word = spoken(rng.choice(KEYWORDS + OTHER_WORDS), voices)
    heard = rng.integers(len(word) // 2)
    return in_noise(word, rng.choice([heard - len(word), RATE - heard]))


def main(folder: Path) -> None:
    for name, (voices, count) in SETS.items():
        clips = {word: [whole(spoken(word, voices)) for _ in range(count)] for word in KEYWORDS}
        clips["_other"] = [other(voices) for _ in range(4 * count)]
        for word, sounds in clips.items():
            (folder / name / word).mkdir(parents=True, exist_ok=True)
            for number, sound in enumerate(sounds):
                soundfile.write(folder / name / word / f"{number}.wav", sound, RATE)
    sentence = [in_noise(spoken(word, SETS["test"][0]), RATE, 2 * RATE) for word in SENTENCE]
    soundfile.write(folder / "sentence.pcm", np.concatenate(sentence), RATE, "PCM_16", "LITTLE", "RAW")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
