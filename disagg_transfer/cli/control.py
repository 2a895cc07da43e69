"""`cancel`, `flush` and `drain`: commands that change what a pipeline is doing."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from disagg_transfer.cli.connection import connected
from disagg_transfer.cli.options import (
    CONNECT_TIMEOUT,
    Address,
    ConnectTimeout,
    Json,
    KeyFile,
    OptionalConfigFile,
    RequestId,
    duration,
    identifier,
)
from disagg_transfer.cli.terminal import print_json, show
from disagg_transfer.errors import DisaggError, RequestTimedOut

if TYPE_CHECKING:
    from disagg_transfer.client.blocking import Client

_POLL_S = 0.1


def cancel(
    request_id: RequestId,
    config: OptionalConfigFile = None,
    address: Address = None,
    key_file: KeyFile = None,
    connect_timeout: ConnectTimeout = CONNECT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Cancel any client's request."""
    with connected(config, address, key_file, connect_timeout, as_json) as client:
        if not client.cancel(request_id):
            raise DisaggError(f"no active request has the id {request_id!r}")
    if as_json:
        print_json({"cancelled": request_id})
    else:
        show(f"cancelled {request_id}")


def flush(
    timeout: Annotated[str, typer.Option(help="How long to wait for the runners.")] = "10m",
    config: OptionalConfigFile = None,
    address: Address = None,
    key_file: KeyFile = None,
    connect_timeout: ConnectTimeout = CONNECT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Call every runner's flush, between its jobs, and wait for them all."""
    with connected(config, address, key_file, connect_timeout, as_json) as client:
        try:
            workers = client.flush(duration("timeout", timeout))
        except TimeoutError:
            raise RequestTimedOut(f"not every runner had flushed after {timeout}") from None
    if as_json:
        print_json({"flushed": workers})
    else:
        show(f"flushed {', '.join(workers)}" if workers else "no worker is registered")


def drain(
    worker: Annotated[str, typer.Argument(callback=identifier, help="Its name, as in `status`.")],
    wait: Annotated[bool, typer.Option(help="Return only once it is drained.")] = True,
    timeout: Annotated[str, typer.Option(help="How long to wait for that.")] = "15m",
    config: OptionalConfigFile = None,
    address: Address = None,
    key_file: KeyFile = None,
    connect_timeout: ConnectTimeout = CONNECT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Give a worker no new work, and let it finish what it has. Needs the service key, if there are keys."""
    with connected(config, address, key_file, connect_timeout, as_json, as_service=True) as client:
        deadline = time.monotonic() + duration("timeout", timeout)
        client.drain(worker)
        while (state := _state_of(worker, client)) == "draining" and wait:
            if time.monotonic() > deadline:
                raise RequestTimedOut(f"{worker} is still draining after {timeout}")
            time.sleep(_POLL_S)
    if as_json:
        print_json({"worker": worker, "state": state})
    else:
        show(f"{worker} is {state}")


def _state_of(name: str, client: "Client") -> str:
    """A report that was sent before the daemon heard of the drain can still say `ready`."""
    worker = next((each for each in client.status()["workers"] if each["name"] == name), {"state": "gone"})
    if worker["state"] not in ("drained", "gone"):
        return "draining"
    if given_up := worker.get("given_up"):
        raise DisaggError(f"{name} is {worker['state']}, and its drain gave up {'; '.join(given_up)}")
    return str(worker["state"])
