"""`cancel`, `flush` and `drain`: commands that change what a pipeline is doing."""

from typing import TYPE_CHECKING, Annotated

import typer

from disagg_transfer.cli.connection import with_client, with_service_client
from disagg_transfer.cli.options import RequestId, duration, identifier
from disagg_transfer.cli.terminal import print_json, show
from disagg_transfer.client.drains import drain_worker
from disagg_transfer.errors import DisaggError, RequestTimedOut

if TYPE_CHECKING:
    from disagg_transfer import Client


@with_client
def cancel(client: "Client", as_json: bool, request_id: RequestId) -> None:
    """Cancel any client's request."""
    if not client.cancel(request_id):
        raise DisaggError(f"no active request has the id {request_id!r}")
    if as_json:
        print_json({"cancelled": request_id})
    else:
        show(f"cancelled {request_id}")


@with_client
def flush(
    client: "Client",
    as_json: bool,
    timeout: Annotated[str, typer.Option(help="How long to wait for the runners.")] = "10m",
) -> None:
    """Call every runner's flush, between its jobs, and wait for them all."""
    try:
        workers = client.flush(duration("timeout", timeout))
    except TimeoutError:
        raise RequestTimedOut(f"not every runner had flushed after {timeout}") from None
    if as_json:
        print_json({"flushed": workers})
    else:
        show(f"flushed {', '.join(workers)}" if workers else "no worker is registered")


@with_service_client
def drain(
    client: "Client",
    as_json: bool,
    worker: Annotated[str, typer.Argument(callback=identifier, help="Its name, as in `status`.")],
    wait: Annotated[bool, typer.Option(help="Return only once it is drained.")] = True,
    timeout: Annotated[str, typer.Option(help="How long to wait for that.")] = "15m",
) -> None:
    """Give a worker no new work, and let it finish what it has. Needs the service key, if there are keys."""
    timeout_s = duration("timeout", timeout)
    state = drain_worker(client, worker, timeout_s if wait else 0)
    if wait and state == "draining":
        raise RequestTimedOut(f"{worker} is still draining after {timeout}")
    if as_json:
        print_json({"worker": worker, "state": state})
    else:
        show(f"{worker} is {state}")
