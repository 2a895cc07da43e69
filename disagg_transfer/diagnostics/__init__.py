"""Tests and measures hosts and pipelines. It returns what it finds, and `cli` prints that."""
