"""KV connectors that split vLLM into prefill and decode. See docs/vllm.md."""

from disagg_transfer.vllm.decode import DecodeConnector
from disagg_transfer.vllm.prefill import PrefillConnector

__all__ = ["DecodeConnector", "PrefillConnector"]
