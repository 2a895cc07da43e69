"""The HTTP front end: a pipeline as one model of the Open Inference Protocol. See docs/http.md.

`server` runs `app`, behind `access`. A POST is an `exchange`: its `body` is parsed by `infer` or `generate`
into a `call`, which an AsyncClient runs. A program can add `own_routes`.

As Python's objects, JSON takes up to 25 times its size. So a request that waits holds only bytes, and the
`converter` makes objects of one large body or result at a time, in a `workspace`. `memory` counts both.
`decoding`, `unpacking` and `content` work in short steps, since a long call into C would keep the event loop
from every other caller. They put the stand-ins of `payload.large` for values that no step could make.
"""

from disagg_transfer.http.server import serve_routes

__all__ = ["serve_routes"]
