"""The README's own pipeline, made and run as it says, but on free ports."""

import re
import shlex
import subprocess
import sys

from tests.http.calling import wait_for_log
from tests.support.cluster import COMMAND, PATIENCE_S, ROOT, reserved_port

README = (ROOT / "README.md").read_text()
SECTION = README.partition("## Your own pipeline")[2].partition("\n## ")[0]


def test_its_functions_are_tested_batched_and_answer_curl(cluster):
    def output_of(*command):
        options = {"cwd": cluster.folder, "text": True, "timeout": PATIENCE_S}
        return subprocess.check_output(command, **options)

    for name, text in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", SECTION, re.DOTALL):
        (cluster.folder / name).write_text(text)
    with cluster.config_file.open("a") as file:
        file.write(f'[controller]\naddress = "{cluster.address}"\n')

    with reserved_port() as port:
        shell = "".join(re.findall(r"```sh\n(.*?)```", SECTION, re.DOTALL)).replace(":8000", f":{port}")
        test, up, curl, answer = shell.splitlines()
        arguments = shlex.split(up.removeprefix("disagg-transfer"))
        cluster.spawn("up", ["env", "--chdir", cluster.folder, *COMMAND, *arguments])
        assert "1 passed" in output_of(sys.executable, "-m", *shlex.split(test))
        wait_for_log(cluster, "up", "(?m)^ready")
        assert output_of(*shlex.split(curl), "--noproxy", "*") == answer.removeprefix("# ")
