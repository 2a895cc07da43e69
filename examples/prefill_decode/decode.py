"""The decode role, with continuous batching: requests join and leave the batch between two tokens."""

import contextlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from disagg_transfer import Job, RequestCancelled, Runner
from disagg_transfer.config import load_config

POLL_S = 0.002


@dataclass
class Answer:
    job: Job
    cache: list[tuple[torch.Tensor, torch.Tensor]]  # by layer: keys and values, each [heads, length, size]
    max_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    largest_batch: int = 1

    @property
    def length(self) -> int:
        return self.cache[0][0].shape[1]


class Decoder:
    def __init__(self, model: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.arriving: list[Answer] = []
        self.batch: list[Answer] = []

    def load(self) -> None:
        """Takes the layers that have come. An answer joins the batch once its cache is whole."""
        arriving, self.arriving = self.arriving, []
        for answer in arriving:
            job = answer.job
            try:
                # Copies, so that the pool has room for the next layers.
                answer.cache += [(each["keys"].clone(), each["values"].clone()) for each in job.take_chunks()]
            except RequestCancelled as cut:
                job.fail(cut)
                continue
            if job.stream_ended:
                answer.max_tokens = job.sources["prefill"]["max_tokens"]
                self.extend(answer, job.sources["prefill"]["token"])
            else:
                self.arriving.append(answer)

    @torch.inference_mode()
    def step(self) -> None:
        """One forward pass gives each answer in the batch its next token."""
        batch, self.batch = self.batch, []
        lengths = torch.tensor([[answer.length] for answer in batch])
        longest = int(lengths.max())

        # Shorter caches are padded on the left, and the mask hides the padding.
        cache = DynamicCache()
        for index, layer in enumerate(zip(*(answer.cache for answer in batch), strict=True)):
            keys, values = (stack_padded(tensors, longest) for tensors in zip(*layer, strict=True))
            cache.update(keys, values, index)
        logits = self.model(
            input_ids=torch.tensor([answer.tokens[-1:] for answer in batch]),
            attention_mask=torch.arange(longest + 1) >= longest - lengths,
            position_ids=lengths,
            cache=cache,
        ).logits

        for row, answer in enumerate(batch):
            start = longest - answer.length
            answer.cache = [(keys[row, :, start:], values[row, :, start:]) for keys, values, *_ in cache]
            answer.largest_batch = max(answer.largest_batch, len(batch))
            self.extend(answer, int(logits[row, -1].argmax()))

    def extend(self, answer: Answer, token: int) -> None:
        """Streams a token. The answer then ends, or stays for the next step."""
        answer.tokens.append(token)
        is_last = token == self.tokenizer.eos_token_id or len(answer.tokens) == answer.max_tokens
        text = self.tokenizer.decode(answer.tokens, skip_special_tokens=True)
        if not is_last:
            text = text.rstrip("\ufffd")  # a character can span tokens, so an unfinished one waits
        answer.job.emit({"token": token, "text": text[len(answer.text) :]})
        answer.text = text
        if answer.job.cancelled:
            answer.job.fail("cancelled")
        elif is_last:
            answer.job.finish({"text": text, "tokens": answer.tokens, "largest_batch": answer.largest_batch})
        else:
            self.batch.append(answer)


def stack_padded(tensors: tuple[torch.Tensor, ...], length: int) -> torch.Tensor:
    return torch.stack([pad(tensor, (0, 0, length - tensor.shape[1], 0)) for tensor in tensors])


def main(worker: str = "decode-0") -> None:
    config = load_config(Path(__file__).with_name("pipeline.toml"))
    decoder = Decoder(config.role("prefill").options["model"])
    with Runner.attach(worker, pipeline=config.name) as runner:
        print(f"Attached to {worker}.", flush=True)
        while not runner.closed:
            # Waits only when idle. The daemon keeps the open jobs within the role's concurrency.
            timeout = 0 if decoder.batch else POLL_S if decoder.arriving else None
            jobs = runner.take(config.role("decode").concurrency, timeout=timeout)
            decoder.arriving += [Answer(job, []) for job in jobs]
            decoder.load()
            if decoder.batch:
                decoder.step()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(*sys.argv[1:])
