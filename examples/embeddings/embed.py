"""Sentence embeddings, a batch at a time."""

from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from disagg_transfer import InvalidRequest, Job


class Embed:
    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModel.from_pretrained(model)

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> dict[Job, dict[str, Any]]:
        texts = [job.inputs.get("text") for job in jobs]
        if not all(isinstance(text, str) for text in texts):  # each is then tried alone, so only one fails
            raise InvalidRequest('the input "text" must be a string')
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        states = self.model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
        vectors = torch.nn.functional.normalize(states.sum(1))
        return {job: {"vector": vector} for job, vector in zip(jobs, vectors, strict=True)}
