"""Nothing is sent to another user's process that holds a port, nor to another pipeline."""

import asyncio
import contextlib
import os
import re
import select
import socket
import subprocess
import sys
import threading

import msgpack
import pytest

from disagg_transfer import AsyncClient, Client, Unreachable
from disagg_transfer.daemon.io.network import Network
from disagg_transfer.wire.common import Refused
from disagg_transfer.wire.keys import join_address, write_keys
from tests.cli.commands import run
from tests.runner.helpers import in_background
from tests.security.test_connection_owners import GREETING, STRANGER, new_socket
from tests.support.cluster import PATIENCE_S, reserved_port, role, to_toml, wait_until
from tests.support.namespaces import Network as Hosts

READY = b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06ROUTER"
ADVICE = f"belongs to user {STRANGER}.*keygen.*insecure = true"


class PortHolder:
    """Completes ZMQ's handshake, says `words` unasked and to the first message, and keeps what it hears."""

    def __init__(self):
        self.listener = new_socket("127.0.0.1", 0)
        self.listener.bind(("127.0.0.1", 0))
        self.listener.listen()
        self.address = join_address(*self.listener.getsockname())
        self.user = STRANGER
        self.words = []
        self.heard = b""
        self.links = []
        self.hang_ups = 0
        self._unanswered = set()

    def turn(self):
        for link in select.select([self.listener, *self.links], [], [], 0)[0]:
            if link is self.listener:
                self._greet(link.accept()[0])
                continue
            data = b""
            with contextlib.suppress(ConnectionError):
                data = link.recv(1 << 16)
                frame = msgpack.packb(self.words)
                if b"READY" in data:
                    link.sendall(READY + bytes([0, len(frame)]) + frame)
                    self._unanswered.add(link)
                elif data and link in self._unanswered:
                    link.sendall(bytes([0, len(frame)]) + frame)
                    self._unanswered.remove(link)
            self.heard += data
            if not data:
                self.hang_ups += 1
                self.links.remove(link)
                link.close()

    def turn_until(self, condition):
        wait_until(lambda: self.turn() or condition())

    def hang_up(self):
        while self.links:
            self.links.pop().close()

    def welcome(self, pipeline):
        limits = {
            "request_timeout_s": 60.0,
            "max_attempts": 1,
            "canary_mode": "off",
            "canary_checksum": "full",
        }
        self.words = [{"type": "welcome", "pipeline": pipeline, "roles": ["only"], **limits}]

    def _greet(self, link):
        os.fchown(link.fileno(), self.user, -1)
        link.sendall(GREETING)
        self.links.append(link)


@pytest.fixture
def holder():
    holder = PortHolder()
    holder.welcome("default")
    yield holder
    holder.hang_up()
    holder.listener.close()


def run_blocking(address, **options):
    with Client(address, **options) as client:
        client.run({"prompt": "secret"})


def run_async(address, **options):
    async def ask():
        async with AsyncClient(address, **options) as client:
            await client.run({"prompt": "secret"})

    asyncio.run(ask())


def outcome_of(holder, work):
    """The work's value or error, unless the holder hears the secret. Then it has the work refused."""
    is_over = threading.Event()

    def serve():
        holder.turn_until(lambda: is_over.is_set() or b"secret" in holder.heard)
        if not is_over.is_set():
            holder.words = [{"type": "refused", "reason": "enough"}]
            holder.hang_up()
            holder.turn_until(is_over.is_set)

    serving = in_background(serve)
    try:
        outcome = work()
    except Unreachable as error:
        outcome = error
    finally:
        is_over.set()
        serving.result()
    return "heard" if b"secret" in holder.heard else outcome


@pytest.mark.parametrize("ask", [run_blocking, run_async])
def test_a_client_sends_another_user_nothing_unless_it_is_insecure(holder, ask):
    error = outcome_of(holder, lambda: ask(holder.address))
    assert isinstance(error, Unreachable) and re.search(ADVICE, str(error))
    assert outcome_of(holder, lambda: ask(holder.address, insecure=True)) == "heard"


def test_a_command_is_insecure_only_if_its_file_says_so(holder, tmp_path):
    def submit(insecure):
        file = write_file(tmp_path, holder.address, security={"insecure": insecure})
        return run("submit", '{"prompt": "secret"}', "-c", file, status=3).err

    assert re.search(ADVICE, outcome_of(holder, lambda: submit(insecure=False)))
    assert outcome_of(holder, lambda: submit(insecure=True)) == "heard"


def test_insecure_takes_only_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        Client(insecure="false")


def test_a_client_with_a_key_says_nothing_to_a_listener_that_answers_its_knock(tmp_path):
    def read_until(link, *words):
        heard = b""
        while not any(word in heard for word in words) and (data := link.recv(1 << 16)):
            heard += data
        return heard

    def answer(listener):
        """It hangs up on a key, so that the client knocks. Returns what follows the knock's handshake."""
        while True:
            with listener.accept()[0] as link:
                link.sendall(GREETING[:12])
                if b"PLAIN" in read_until(link, b"CURVE", b"PLAIN"):
                    link.sendall(b"PLAIN".ljust(52, b"\0"))
                    read_until(link, b"HELLO")
                    link.sendall(b"\x04\x08\x07WELCOME")
                    assert b"INITIATE" in read_until(link, b"INITIATE")
                    link.sendall(READY)
                    return read_until(link, b"hello")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_S)
        with Client(join_address(*listener.getsockname()), write_keys(tmp_path)[1]) as client:
            in_background(client.status)
            assert answer(listener) == b""


def test_a_pipeline_on_another_host_needs_no_word_from_its_client(cluster):
    with Hosts(2) as network:
        here, elsewhere = network.hosts
        settings = {"controller": {"address": f"tcp://{here.address}:5570"}, "security": {"insecure": True}}
        cluster.configure(role("only"), **settings).start_controller(prefix=here.prefix)
        status = ["status", "--address", cluster.address, "--connect-timeout", f"{PATIENCE_S}s"]
        subprocess.run([*elsewhere.prefix, sys.executable, "-m", "disagg_transfer", *status], check=True)


def test_a_client_checks_the_owner_on_each_connection(holder):
    holder.user = 0
    with Client(holder.address) as client:
        in_background(client.run, {"prompt": "secret"})
        holder.turn_until(lambda: b"secret" in holder.heard)
        holder.user = STRANGER
        holder.heard = b""
        holder.hang_up()
        holder.turn_until(lambda: holder.hang_ups >= 2 or b"secret" in holder.heard)
    assert b"secret" not in holder.heard


def test_a_question_is_not_asked_again_of_another_pipeline(holder):
    holder.user = 0
    with Client(holder.address) as client:
        draining = in_background(client.drain, "secret")
        holder.turn_until(lambda: b"secret" in holder.heard)
        holder.welcome("staging")
        holder.heard = b""
        holder.hang_up()
        holder.turn_until(lambda: draining.done() or b"secret" in holder.heard)
        assert b"secret" not in holder.heard
        assert "now serves 'staging'" in str(draining.exception())


def test_a_client_that_names_its_pipeline_compares_on_each_connection(holder):
    holder.user = 0
    with Client(holder.address, pipeline="default") as client:
        first = in_background(client.run, {"prompt": "first"})
        holder.turn_until(lambda: b"first" in holder.heard)
        holder.welcome("staging")
        holder.hang_up()
        holder.turn_until(first.done)
        error = outcome_of(holder, lambda: client.run({"prompt": "secret"}))
    assert isinstance(error, Unreachable) and "'staging', not 'default'" in str(error)


@contextlib.contextmanager
def daemon_s_network(controller_address, insecure=False):
    """Yields what it has heard, and a function that turns its loop and may send to a peer."""
    loop = asyncio.new_event_loop()
    heard = []

    async def connect():
        return Network(
            "tcp://127.0.0.1:0",
            controller_address,
            None,
            admit_other_users=insecure,
            on_new_connection=lambda: network.controller.send(Refused("secret")),
            on_controller=heard.extend,
            on_peer=lambda messages, host: None,
            on_bad_message=heard.append,
        )

    async def send(address):
        network.send_to_peers([(address, Refused("secret"))] if address else [])
        await asyncio.sleep(0.001)

    loop.set_exception_handler(lambda loop, context: heard.append(context["exception"]))
    network = loop.run_until_complete(connect())
    try:
        yield heard, lambda peer=None: loop.run_until_complete(send(peer))
    finally:
        network.close()
        loop.close()


def test_a_daemon_neither_tells_nor_obeys_another_user_that_takes_its_controller_s_port(holder):
    holder.user = 0
    holder.words = [{"type": "ping"}]
    with daemon_s_network(holder.address) as (heard, turn):
        holder.turn_until(lambda: turn() or b"READY" in holder.heard)
        holder.turn_until(lambda: turn() or heard)
        heard.clear()
        holder.user = STRANGER
        holder.hang_up()
        holder.turn_until(lambda: turn() or holder.hang_ups >= 2 or heard)
        assert heard == [] and b"secret" not in holder.heard
        holder.user = 0
        holder.turn_until(lambda: turn() or b"secret" in holder.heard)


@pytest.mark.parametrize("insecure", [False, True])
def test_a_daemon_checks_each_connection_to_a_peer_unless_it_is_insecure(holder, insecure):
    holder.user = 0
    holder.words = []
    with reserved_port() as port, daemon_s_network(join_address("127.0.0.1", port), insecure) as (_, turn):
        holder.turn_until(lambda: turn(holder.address) or b"secret" in holder.heard)
        holder.user = STRANGER
        holder.heard = b""
        holder.hang_up()
        holder.turn_until(lambda: turn(holder.address) or holder.hang_ups >= 2 or b"secret" in holder.heard)
        assert (b"secret" in holder.heard) == insecure
        holder.user = 0
        holder.turn_until(lambda: turn() or b"secret" in holder.heard)


def write_file(folder, address, **sections):
    sections |= {"controller": {"address": address}, "roles": [role("only")]}
    file = folder / "other.toml"
    file.write_text("\n".join(f"{key} = {to_toml(value)}" for key, value in sections.items()))
    return file


@pytest.fixture(scope="module")
def staging(module_cluster):
    module_cluster.configure(role("only"), name="staging").start_controller()
    module_cluster.client.status()
    return module_cluster


@pytest.mark.parametrize(
    "command",
    [
        *("submit --timeout 0.1s", "status", "requests", "cancel id", "top -n1", "trace id", "violations"),
        *("flush", "drain only-0", "undrain only-0", "reload", "scale only 2", "bench"),
    ],
)
def test_a_command_refuses_another_pipeline_than_its_file_s(staging, tmp_path, command):
    file = write_file(tmp_path, staging.address, name="production")
    assert "'staging', not 'production'" in run(*command.split(), "-c", file, status=3).err
    assert staging.client.requests() == []


def test_doctor_reports_another_pipeline(staging, tmp_path):
    file = write_file(tmp_path, staging.address, name="production")
    assert "'staging', not 'production'" in run("doctor", "-c", file, status=1).out
