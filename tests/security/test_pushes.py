"""Even a peer that may talk to a daemon is pushed nothing without a ticket that the daemon issued."""

import os

import msgpack
import numpy as np
import pytest
import zmq

from disagg_transfer import Runner, Unreachable
from disagg_transfer.payload.packer import Packer
from tests.protocol.plain_client import PlainClient, write_payload
from tests.support.cluster import PATIENCE_S, role


def test_a_daemon_pushes_neither_for_a_made_up_ticket_nor_to_a_mere_address(cluster):
    output = {"x": np.arange(100_000)}
    cluster.start(role("first", None), role("last", None))
    with (
        Runner.attach("first-0", runtime_dir=cluster.runtime_dir) as first,
        PlainClient(cluster.address) as client,
        PlainClient(cluster.worker("first-0")["address"]) as peer,
        zmq.Context.instance().socket(zmq.ROUTER) as answers,
    ):
        client.hello()
        token = client.submit(write_payload({}), "staged")
        first.take(1, PATIENCE_S)[0].finish(output)
        cluster.wait_for_request("staged", "last_waiting")

        answers.rcvtimeo = PATIENCE_S * 1000
        port = answers.bind_to_random_port("tcp://127.0.0.1")
        slot = {"reply_to": f"tcp://127.0.0.1:{port}", "session": f"127.0.0.1:{port}", "start_id": 1}
        slot |= {"address": 4096, "size": len(Packer(output).to_bytes(0))}
        for number, ticket in enumerate([b"", bytes(16), os.urandom(16), token, b"staged"]):
            peer.send("grant", ticket=ticket, destination=slot | {"grant": number})
            (answer,) = msgpack.unpackb(answers.recv_multipart()[1])
            assert (answer["grant"], answer.get("outcome")) == (number, "missing")

        with pytest.raises(Unreachable, match="no worker named"):
            first.send(slot["session"], "key", output)

        with Runner.attach("last-0", runtime_dir=cluster.runtime_dir) as last:
            (job,) = last.take(1, PATIENCE_S)
            assert np.array_equal(job.inputs["x"], output["x"])
            job.finish({})
            assert client.receive("result")["token"] == token
