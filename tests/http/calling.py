"""A plain HTTP client."""

import contextlib
import http.client
import json
import re
from dataclasses import dataclass

from tests.support.cluster import PATIENCE_S, wait_until

MODEL = "/v2/models/default"


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = [line for line in self.body.decode().splitlines() if line and not line.startswith(":")]
        return [json.loads(line.removeprefix("data: ")) for line in lines]


@dataclass
class FrontEnd:
    port: int

    @contextlib.contextmanager
    def begin(self, route, body=None, headers=None):
        """Sends a request, and hangs up on leaving. Without a body it is a GET."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        ) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            path = route if route.startswith("/") else f"{MODEL}/{route}"
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            yield connection

    def ask(self, route, body=None, headers=None):
        with self.begin(route, body, headers) as connection:
            return answer_of(connection)


def answer_of(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


def wait_for_log(cluster, name, pattern):
    def found():
        assert cluster.processes[name].poll() is None, cluster.log(name)
        return re.search(pattern, cluster.log(name))

    return wait_until(found, f"{name} to say {pattern}")
