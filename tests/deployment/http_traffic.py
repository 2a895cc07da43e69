"""Runs in the guest: CONFIG URL. Checks the front end's answer, and prints its status for a wrong token."""

import json
import sys
import time
import urllib.error
import urllib.request

import numpy as np

from disagg_transfer.config import load_config
from disagg_transfer.oracle import Plan

config, url = load_config(sys.argv[1]), sys.argv[2]
plan = Plan.of_sizes([1 << 20] * (len(config.roles) - 1) + [100])
request_id = str(time.time())


def generate(token):
    body = json.dumps({"id": request_id, "parameters": plan.params()}).encode()
    # On loopback, the front end's own user needs a token only for a request that was relayed.
    headers = {"Authorization": f"Bearer {token}", "X-Forwarded-For": "192.0.2.1"}
    request = urllib.request.Request(f"{url}/v2/models/{config.name}/generate", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


answer = generate(config.beside(config.http.token_file).read_text().strip())
assert plan.is_right(request_id, {"data": np.array(answer["data"], np.uint8), "seen": answer["seen"]})
try:
    generate("wrong")
except urllib.error.HTTPError as error:
    print(error.code)
