"""Writes the answer, and hands on each sentence as soon as it is complete."""

import re
from collections.abc import Generator, Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from disagg_transfer import Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = re.compile(r".*?[^\d\s][.!?:]\s+", re.DOTALL)  # a digit before the stop numbers a list


class Think:
    def __init__(self) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def __call__(self, job: Job) -> Generator[dict[str, str], None, dict[str, str]]:
        question, text, said = job.inputs["question"], "", 0
        for text in self.write(question, job.params["max_tokens"]):
            while job.params["streaming"] and (sentence := SENTENCE.match(text, said)):
                yield {"sentence": sentence.group()}
                said = sentence.end()
        if text[said:]:
            yield {"sentence": text[said:]}  # without streaming, the whole answer
        return {"question": question, "answer": text}

    @torch.inference_mode()
    def write(self, question: str, max_tokens: int) -> Iterator[str]:
        """The answer so far, after each token."""
        chat = [{"role": "user", "content": question}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        unread, cache, tokens = prompt["input_ids"], DynamicCache(), []
        for _ in range(max_tokens):
            unread = self.model(input_ids=unread, cache=cache, logits_to_keep=1).logits.argmax(-1)
            if int(unread) == self.tokenizer.eos_token_id:
                return
            tokens.append(int(unread))
            yield self.tokenizer.decode(tokens)
