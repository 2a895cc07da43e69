"""A program with routes of its own: `routes.py FILE`."""

import sys

from disagg_transfer.http import serve_routes


async def submit(body, client):
    return await client.submit({}, params=body["parameters"], request_id=body["id"])


async def wait(body, client):
    return await (await submit(body, client)).result()


async def leave(body, client):
    return {"id": (await submit(body, client)).request_id}


if __name__ == "__main__":
    serve_routes(sys.argv[1], {"/wait": wait, "/leave": leave}, port=0)
