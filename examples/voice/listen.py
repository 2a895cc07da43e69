"""Speech to text."""

import io
from typing import Any

import soundfile
import soxr
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from disagg_transfer import Job

MODEL = "openai/whisper-tiny"
LONGEST_S = 30  # Whisper would drop the rest


class Listen:
    def __init__(self) -> None:
        self.processor: Any = AutoProcessor.from_pretrained(MODEL)
        self.model = AutoModelForSpeechSeq2Seq.from_pretrained(MODEL)

    def __call__(self, job: Job) -> dict[str, Any]:
        try:
            samples, rate = soundfile.read(io.BytesIO(job.inputs["wav"]), dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"the recording is no WAV file: {error.error_string}") from None
        if not 0 < len(samples) <= LONGEST_S * rate:
            raise ValueError(
                f"the recording lasts {len(samples) / rate:.1f} s, and may last up to {LONGEST_S} s"
            )
        wanted_rate = self.processor.feature_extractor.sampling_rate
        mono = soxr.resample(samples.mean(axis=1), rate, wanted_rate)
        heard = self.processor(
            mono, sampling_rate=wanted_rate, return_tensors="pt", return_attention_mask=True
        )
        tokens = self.model.generate(**heard, language="en", task="transcribe")
        return {"question": self.processor.decode(tokens[0], skip_special_tokens=True).strip()}
