"""A real nginx before a front end, on loopback, with its defaults but for the timeout."""

import contextlib
import socket
import subprocess

from tests.http.calling import FrontEnd
from tests.support.cluster import reserved_port, wait_until
from tests.support.prerequisites import find_tool

SETTINGS = """
daemon off;
master_process off;  # so it stays the test's user, whom the front end admits
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_folders}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://127.0.0.1:{upstream};
            proxy_read_timeout {timeout_s}s;
        }}
    }}
}}
"""


@contextlib.contextmanager
def nginx_before(front, folder, timeout_s):
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    with reserved_port() as port:
        settings = SETTINGS.format(
            temporary_folders=folders, port=port, upstream=front.port, timeout_s=timeout_s
        )
        (folder / "nginx.conf").write_text(settings)
        with subprocess.Popen(
            [find_tool("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        ) as process:

            def listens():
                assert process.poll() is None
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            try:
                wait_until(listens, "nginx")
                yield FrontEnd(port)
            finally:
                process.terminate()
