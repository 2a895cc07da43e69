"""`up`: a whole pipeline on this machine, in the foreground."""

import contextlib
import logging
import signal
import time
from typing import Annotated, NoReturn

import typer

from disagg_transfer.cli.options import (
    ConfigFile,
    LogFormat,
    LogLevel,
    RuntimeDir,
    flag,
    host_and_port,
    log_settings,
)
from disagg_transfer.config import load_config
from disagg_transfer.errors import DisaggError
from disagg_transfer.launcher.gpus import replica_names, share_gpus, split_gpus
from disagg_transfer.launcher.pipeline import CONTROLLER, Pipeline
from disagg_transfer.logs import configure_logging

log = logging.getLogger(__name__)

_CHECK_EVERY_S = 0.25


class _Terminated(BaseException):
    """Is to SIGTERM what KeyboardInterrupt is to SIGINT."""


def up(
    config: ConfigFile,
    gpus: Annotated[
        str,
        typer.Option(
            envvar="DISAGG_GPUS", help="Such as 0,1,2,3; divided among the workers. Default: those visible."
        ),
    ] = "",
    metrics: Annotated[
        str | None,
        typer.Option(
            envvar="DISAGG_METRICS",
            metavar="HOST:PORT",
            help="Where the controller serves /metrics, which covers the workers too.",
        ),
    ] = None,
    runtime_dir: RuntimeDir = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run the controller and every role's replicas on this machine. Ctrl-C stops them; SIGTERM drains."""
    configure_logging("up", *log_settings(log_level, log_format))
    settings = load_config(config)
    gpus_of = share_gpus(settings, split_gpus(gpus))
    if metrics:
        flag("metrics", host_and_port, metrics)

    def flags_of(name: str) -> list[str]:
        flags = {"log-level": log_level, "log-format": log_format}
        if name == CONTROLLER:
            flags["metrics"] = metrics or ""
        else:
            flags |= {"gpus": ",".join(gpus_of.get(name, ())), "runtime-dir": str(runtime_dir or "")}
        return [f"--{key}={value}" for key, value in flags.items() if value]

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _on_terminate)
    with contextlib.suppress(KeyboardInterrupt, _Terminated), Pipeline(settings) as pipeline:
        try:
            pipeline.start(flags_of)
            _serve(pipeline)
        except _Terminated:
            if pipeline.accepts_requests:
                _drain(pipeline)
    log.info("stopped")


def _on_terminate(*_: object) -> NoReturn:
    raise _Terminated


def _serve(pipeline: Pipeline) -> NoReturn:
    print(_announcement(pipeline), flush=True)
    while True:
        time.sleep(_CHECK_EVERY_S)
        pipeline.check()


def _drain(pipeline: Pipeline) -> None:
    try:
        pipeline.drain(lambda: log.info("draining; Ctrl-C or another SIGTERM stops at once"))
    except (KeyboardInterrupt, _Terminated):
        raise DisaggError("the drain was cut short, and gave up whatever work was left") from None


def _announcement(pipeline: Pipeline) -> str:
    config = pipeline.config
    names = [child.name for workers in pipeline.workers.values() for child in workers]
    text = f"ready: pipeline {config.name} at {config.controller.address}, with {', '.join(names)}"
    empty = [name for role in config.roles if not role.handler for name in replica_names(role)]
    if waiting := [name for name in empty if name in names]:
        text += f"; runners can now attach to {', '.join(waiting)}"
    return text
