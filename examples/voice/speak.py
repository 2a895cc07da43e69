"""Text to speech. As a script it makes a recording of a question."""

import argparse
import wave
from collections.abc import Generator
from typing import Any

from huggingface_hub import hf_hub_download
from piper import PiperVoice

from disagg_transfer import Job

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


class Speak:
    def __init__(self) -> None:
        self.voice = PiperVoice.load(hf_hub_download(VOICES, VOICE), hf_hub_download(VOICES, f"{VOICE}.json"))

    def __call__(self, job: Job) -> Generator[dict[str, Any], None, dict[str, str]]:
        for chunk in job.chunks():
            samples = b"".join(part.audio_int16_bytes for part in self.voice.synthesize(chunk["sentence"]))
            yield {"text": chunk["sentence"], "samples": samples, "rate": self.voice.config.sample_rate}
        return dict(job.sources["think"])  # there once the stream has ended


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("wav")
    arguments = parser.parse_args()
    with wave.open(arguments.wav, "wb") as recording:
        Speak().voice.synthesize_wav(arguments.text, recording)
