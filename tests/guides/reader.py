"""Follows a guide as its reader would: saves its files, types its commands, and compares what they print.

A code block is a file if the line before it ends with the file's name and a colon. In a `console` block, a
command follows its host's prompt, and the lines below it must be among those that it prints, in that order.
"""

import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.cluster import ROOT, wait_until

GUIDES = ROOT / "docs/guides"
_BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)
_PROMPT = re.compile(r"^(\w*)\$ (.*)\n", re.MULTILINE)
_KEEPS_RUNNING = re.compile(r"disagg-transfer (up|controller|worker) ")


@dataclass
class Host:
    prefix: list = field(default_factory=list)
    env: dict = field(default_factory=dict)


class Reader:
    """`varying` is a pattern for what may differ from the page, as `...` always may."""

    def __init__(self, cluster, hosts, *, patience_s=100, varying=None):
        self._cluster = cluster
        self._hosts = hosts  # by prompt
        self._patience_s = patience_s
        self._wildcard = "|".join(filter(None, [r"\.\.\.", varying]))
        self._folder = cluster.folder / "empty"
        self._folder.mkdir()
        self._running = {}  # by command
        self.commands = []

    def follow(self, page):
        for file, language, text in _BLOCK.findall(page):
            if language == "console":
                self._type_all(text)
            else:
                assert file, f"nothing says where this belongs:\n{text}"
                (self._folder / file).write_text(text)
        for command in list(self._running):
            self._interrupt(command)

    def _type_all(self, block):
        before, *parts = _PROMPT.split(block)
        assert not before and parts, f"this does not begin with a command:\n{block}"
        for prompt, command, shown in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            self._type(self._hosts[prompt], command, shown)

    def _type(self, host, command, shown):
        if command in self._running:
            self._interrupt(command)
        name = f"command-{len(self.commands)}"
        self.commands.append(command)
        env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "120"}
        shell = ["env", "--chdir", self._folder, "sh", "-c", f"exec {command}"]
        process = self._cluster.spawn(name, [*host.prefix, *shell], env | host.env)

        def has_printed_all():
            return self._is_among(shown, self._cluster.log(name))

        if _KEEPS_RUNNING.match(command):
            self._running[command] = process
            wait_until(lambda: has_printed_all() or process.poll() is not None, command, self._patience_s)
        else:
            assert process.wait(self._patience_s) == 0, command
        assert has_printed_all(), f"{command} did not print\n{shown}\nbut\n{self._cluster.log(name)}"

    def _interrupt(self, command):
        process = self._running.pop(command)
        assert process.poll() is None, f"{command} has ended by itself"
        process.send_signal(signal.SIGINT)
        if process.wait(self._patience_s):
            raise subprocess.CalledProcessError(process.returncode, command)

    def _is_among(self, shown, printed):
        unread = (" ".join(line.split()) for line in printed.splitlines())
        for line in filter(str.strip, shown.splitlines()):
            if line == "...":  # any number of lines
                continue
            fixed_parts = re.split(self._wildcard, " ".join(line.split()))
            pattern = re.compile(".*".join(map(re.escape, fixed_parts)))
            if not any(map(pattern.fullmatch, unread)):
                return False
        return True
