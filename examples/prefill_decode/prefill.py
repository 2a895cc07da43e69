"""The prefill role: reads the prompt, streams its KV cache layer by layer, and returns the first token."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from disagg_transfer import Job


class StreamingCache(DynamicCache):  # type: ignore[misc]
    """Each layer is on its way while the next ones are computed."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def update(self, keys: torch.Tensor, values: torch.Tensor, *others: Any, **options: Any) -> Any:
        self.job.stream({"keys": keys[0], "values": values[0]})
        return super().update(keys, values, *others, **options)


class Prefill:
    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    @torch.inference_mode()
    def __call__(self, job: Job) -> dict[str, Any]:
        chat = [{"role": "user", "content": job.inputs["prompt"]}]
        prompt: Any = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )

        # Checked here, where an exception fails one request. In decode.py it would end a whole batch.
        max_tokens = job.params.get("max_tokens", 64)
        room = self.model.config.max_position_embeddings - prompt["input_ids"].shape[1]
        if not isinstance(max_tokens, int) or not 1 <= max_tokens <= room:
            raise ValueError(f"max_tokens is {max_tokens!r}, and this prompt leaves room for 1 to {room}")

        output = self.model(**prompt, cache=StreamingCache(job), logits_to_keep=1)
        return {"token": int(output.logits[0, -1].argmax()), "max_tokens": max_tokens}
