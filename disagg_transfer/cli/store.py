"""`store`: lists the store's keys, and moves values between it and safetensors files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from disagg_transfer.cli.connection import with_client, with_service_client
from disagg_transfer.cli.options import checking, duration, flag
from disagg_transfer.cli.terminal import format_duration, print_json, show, table, tell
from disagg_transfer.config import values
from disagg_transfer.errors import DisaggError, RequestTimedOut
from disagg_transfer.system.limits import DESCRIBED_KEYS
from disagg_transfer.wire.arguments import checked_key, checked_prefix
from disagg_transfer.wire.common import Keeping

if TYPE_CHECKING:
    from disagg_transfer import Client

Key = Annotated[str, typer.Argument(metavar="KEY", callback=checking(checked_key))]
File = Annotated[Path, typer.Argument(metavar="FILE", readable=False, help="A safetensors file.")]
Checkpoint = Annotated[
    Path,
    typer.Argument(
        metavar="CHECKPOINT",
        readable=False,
        help="A safetensors file, the index of several, or a folder from `save_pretrained`.",
    ),
]

app = typer.Typer(no_args_is_help=True, help="List, write and read the values in the store.")


@app.command("list")
@with_client
def list_keys(
    client: "Client",
    as_json: bool,
    prefix: Annotated[
        str, typer.Argument(metavar="[PREFIX]", callback=checking(checked_prefix), help="Default: every key.")
    ] = "",
) -> None:
    """List the keys that begin with PREFIX, and the workers that have each."""
    found = client._describe_keys(prefix)
    total = len(client.keys(prefix)) if len(found) == DESCRIBED_KEYS else len(found)
    if as_json:
        print_json({"keys": found, "total": total})
    elif found:
        headings = ("key", "workers", "copies", "version", "size", "expires in")
        show(table(headings, map(_row_of, found), text_columns=2))
    else:
        show("no keys")
    if total > len(found):
        print(f"these are the first {len(found)} of {total} keys; give a longer prefix", file=sys.stderr)


@app.command()
@with_client
def put(
    client: "Client",
    as_json: bool,
    key: Key,
    checkpoint: Checkpoint,
    ttl: Annotated[str | None, typer.Option(help="Delete it after this long, such as 10m.")] = None,
    copies: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, help="How many workers keep it. Default: 2.")
    ] = None,
    cache: Annotated[bool, typer.Option("--cache", help="Keep one copy, which may be evicted.")] = False,
) -> None:
    """Make a checkpoint's tensors the value of a key."""
    from disagg_transfer.cli.files import read_checkpoint

    if cache and copies is not None:
        raise typer.BadParameter("--cache keeps one copy, so it does not go with --copies")
    ttl_s = None if ttl is None else duration("ttl", ttl)
    with _timeouts_as_errors():
        version = client.put(
            key, read_checkpoint(checkpoint), ttl=ttl_s, copies=copies or Keeping().copies, cache=cache
        )
    tell(as_json, {"key": key, "version": version}, f"{key} has version {version}")


@app.command()
@with_client
def get(
    client: "Client",
    as_json: bool,
    key: Key,
    file: File,
    timeout: Annotated[str, typer.Option(help="How long to wait for the key to get a value.")] = "0s",
) -> None:
    """Save the value of a key, which must be a flat dict of tensors, as a file."""
    from disagg_transfer.cli.files import as_tensors, write_safetensors

    timeout_s = flag("timeout", values.wait, timeout)
    value = client.get(key, timeout=timeout_s)
    if value is None and timeout_s:
        raise RequestTimedOut(f"the store still has no key {key!r} after {timeout}")
    if value is None:
        raise _no_such_key(key)
    write_safetensors(file, as_tensors(value))
    saved = {"key": key, "version": value.version, "file": str(file)}
    tell(as_json, saved, f"saved version {value.version} of {key} as {file}")


@app.command()
@with_service_client
def publish(
    client: "Client",
    as_json: bool,
    key: Key,
    checkpoint: Checkpoint,
    timeout: Annotated[
        str | None, typer.Option(help="How long to wait for that. Default: the request timeout.")
    ] = None,
) -> None:
    """Put a checkpoint's tensors, and wait until every subscriber has applied them.

    Needs the service key, if there are keys.
    """
    from disagg_transfer.cli.files import read_checkpoint

    timeout_s = None if timeout is None else duration("timeout", timeout)
    with _timeouts_as_errors():
        version = client.publish(key, read_checkpoint(checkpoint), timeout=timeout_s)
    tell(as_json, {"key": key, "version": version}, f"published version {version} of {key}")


@app.command()
@with_client
def delete(client: "Client", as_json: bool, key: Key) -> None:
    """Delete a key and its value."""
    if not client.delete(key):
        raise _no_such_key(key)
    tell(as_json, {"deleted": key}, f"deleted {key}")


def _row_of(described: dict[str, Any]) -> tuple[object, ...]:
    copies = described["copies"]
    workers = ", ".join(described["workers"]) if copies else "lost"
    if unnamed := copies - len(described["workers"]):
        workers += f" and {unnamed} more"
    return (
        described["key"],
        workers,
        f"{copies} (cache)" if described["cache"] else copies,
        described["version"],
        values.format_size(described["bytes"]),
        "-" if described["ttl_s"] is None else format_duration(described["ttl_s"]),
    )


def _no_such_key(key: str) -> DisaggError:
    return DisaggError(f"the store has no key {key!r}")


@contextmanager
def _timeouts_as_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise RequestTimedOut(str(error)) from None
