"""A program with routes of its own: `routes.py FILE`. Its streams are kept alive at a test's pace."""

import sys

from disagg_transfer.http import serve_routes, stream

KEEP_ALIVE_S = 0.1


async def submit(body, client):
    return await client.submit({}, params=body["parameters"], request_id=body["id"])


async def wait(body, client):
    return await (await submit(body, client)).result()


async def leave(body, client):
    return {"id": (await submit(body, client)).request_id}


async def relay(body, client):
    yield await wait(body, client)


if __name__ == "__main__":
    stream.KEEP_ALIVE_S = KEEP_ALIVE_S
    serve_routes(sys.argv[1], {"/wait": wait, "/leave": leave, "/relay": relay}, port=0)
