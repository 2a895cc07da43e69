"""A real nginx before a front end, on loopback and as the front end's own user."""

import contextlib
import re
import socket
import subprocess

from tests.http.calling import FrontEnd
from tests.support.cluster import ROOT, reserved_port, wait_until
from tests.support.prerequisites import find_tool

BARE = "location / { proxy_pass http://127.0.0.1:8000; proxy_read_timeout 2s; }"
DOCUMENTED = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/http.md").read_text(), re.DOTALL)[0]
SETTINGS = """
daemon off;
master_process off;  # so it stays the test's user
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_folders}
    server {{
        listen 127.0.0.1:{port};
        {location}
    }}
}}
"""


@contextlib.contextmanager
def nginx_before(front, folder, location):
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    with reserved_port() as port:
        location = location.replace(":8000", f":{front.port}")
        settings = SETTINGS.format(temporary_folders=folders, port=port, location=location)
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
