"""What `doctor` checks: this host against the pools, and the links of a running pipeline."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from typing import Any

from disagg_transfer.cli.summaries import ready_workers
from disagg_transfer.client.asynchronous import AsyncClient
from disagg_transfer.config import Config, RoleConfig
from disagg_transfer.daemon.layout import Layout
from disagg_transfer.engine import Finding, check_host
from disagg_transfer.engine.host import check_rdma_ports, choose_transport
from disagg_transfer.errors import ConfigError, DisaggError, Overloaded

_BUSY_FOR_S = 15.0  # after a failed probe, the target's slot is held until the fence
_RETRY_S = 0.25


def host_findings(config: Config, roles: Sequence[RoleConfig], rdma_device: str | None) -> list[Finding]:
    """The memlock limit is per process, so the role that locks most decides."""
    setting = config.transfer.transport
    findings = check_host(
        transport=setting,
        rdma_device=rdma_device,
        locked_bytes=max(_locked_bytes(config, role) for role in roles),
        cuda=any(role.pool_device == "cuda" for role in roles),
    )
    if setting == "auto" and choose_transport(setting, rdma_device) == "tcp":
        found = f"{check_rdma_ports(None).found}, so workers here use TCP"
        findings.append(Finding("RDMA ports", True, 'none, with transport = "auto"', found, ""))
    return findings


def _locked_bytes(config: Config, role: RoleConfig) -> int:
    """A fence has two windows of the receive pool open for a moment."""
    layout = Layout.of(config, role)
    return 0 if role.pool_device == "cuda" else layout.send_bytes + 2 * layout.receive_bytes


async def pipeline_findings(client: AsyncClient, status: dict[str, Any]) -> list[Finding]:
    roles = [role["name"] for role in status["roles"]]
    findings = [_staffing(status, role) for role in roles]
    # A worker takes one probe at a time.
    for into_one in await asyncio.gather(
        *(
            _probe_from_each(client, ready_workers(status, before), target)
            for before, after in itertools.pairwise(roles)
            for target in ready_workers(status, after)
        )
    ):
        findings += into_one
    return findings


def _staffing(status: dict[str, Any], role: str) -> Finding:
    states = [f"{each['name']} is {each['state']}" for each in status["workers"] if each["role"] == role]
    return Finding(
        f"role {role}",
        ok=bool(ready_workers(status, role)),
        need="a ready worker",
        found=", ".join(states) or "no worker",
        fix=f"start one with `disagg-transfer worker -c FILE --role {role}`, or read its log",
    )


async def _probe_from_each(
    client: AsyncClient, sources: list[dict[str, Any]], target: dict[str, Any]
) -> list[Finding]:
    findings = []
    for source in sources:
        error = await _probe(client, source["name"], target["name"])
        findings.append(
            Finding(
                f"write from {source['name']} to {target['name']}",
                ok=error is None,
                need="a test payload, sent as requests are, intact in the receive pool's last bytes",
                found=str(error or "it arrived intact"),
                fix=f"let the two hosts reach each other's control ports ({source['address']} and "
                f"{target['address']}) and --data-ports; check each worker's --host and --rdma-device",
            )
        )
    return findings


async def _probe(client: AsyncClient, source: str, target: str) -> DisaggError | None:
    deadline = time.monotonic() + _BUSY_FOR_S
    while True:
        try:
            await client._probe(source, target)
        except ConfigError:
            raise  # this key may not ask, which says nothing about the link
        except DisaggError as error:
            if not isinstance(error, Overloaded) or time.monotonic() > deadline:
                return error
            await asyncio.sleep(_RETRY_S)
        else:
            return None
