"""Every error that the package raises on purpose."""


class DisaggError(Exception):
    """The base of all the package's errors.

    An argument of the wrong type or range raises TypeError or ValueError instead.

    Attributes:
        request_id: The id of the request that the error is about, or None.
    """

    request_id: str | None = None  # set if the error is about a request

    def name_request(self, request_id: str) -> None:
        """Sets `request_id` and adds it to the error's notes, unless the error already names a request."""
        if self.request_id is None:
            self.request_id = request_id
            self.add_note(f"request id: {request_id!r}")


class ConfigError(DisaggError):
    """A file, flag, key or host setting is wrong, or two processes disagree on one.

    It is also raised for a call that the configuration or the caller's key does not allow, and for a `reload`
    or `scale` that failed.
    """


class PayloadError(DisaggError):
    """A value cannot be sent or read as asked.

    Its type is not one that a payload holds, it is too large or too deeply nested, or it does not fit where
    it should go. The message names the value's path where it can, such as `payload['a'][2]`.
    """


class InvalidRequest(DisaggError):
    """Raise this in a handler to blame the caller for bad input.

    The client gets RequestFailed with the kind "invalid", your message and no traceback. An HTTP caller gets
    a 400.
    """


class Unreachable(DisaggError):
    """A controller, daemon or worker did not answer, or did not let the caller in.

    It is also raised if the client is closed, the pipeline is shutting down, the controller belongs to
    another user or pipeline, or a named worker is not registered.
    """


class Overloaded(DisaggError):
    """A queue or buffer is full, or another limit is reached. The same call may succeed later."""


class DuplicateRequest(DisaggError):
    """An active request already has this id, or an unclaimed direct transfer already has this key."""


class RequestTimedOut(DisaggError):
    """The request's deadline passed, or an overloaded role could not have met it. The request is over.

    This is not a TimeoutError. `Request.result(timeout)` raises TimeoutError, and that request goes on.
    """


class RequestCancelled(DisaggError):
    """The request was cancelled, or its client was closed.

    In a handler, it means that the job is no longer wanted: its request is over, or the job runs again.
    `job.chunks()`, `job.call` and a waiting `job.get` raise it then.
    """


class Restarted(DisaggError):
    """A role ran again after a fault, and its new events differ from those that you have read.

    Only `events()` raises this. The request goes on, and `result()` is not affected. Discard that role's
    events, and call `events(restarts=True)` to read those of the new attempt.

    Attributes:
        role: The role whose earlier events no longer hold.
    """

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


class Lost(DisaggError):
    """Data that had been accepted is gone: every copy of a stored value, or a direct transfer's payload."""


class RequestFailed(DisaggError):
    """A request, or a call to another role, ended in an error.

    `kind` says what went wrong:

    - "handler": a handler raised, or called `job.fail`.
    - "invalid": a handler raised InvalidRequest, or the pipeline cannot serve the request as it was made.
    - "worker_lost": a runner or daemon died or hung, and no attempt is left.
    - "transfer": a payload could not be moved, or is too large for a worker.
    - "corrupt": a payload arrived damaged, and no attempt is left.

    Attributes:
        message: The cause, without the traceback.
        kind: One of the kinds above.
        role: The role that failed, or "".
        worker: The name of the worker on which it failed, or "".
        error_type: The class name of the handler's exception, or "".
        traceback: The handler's traceback as text, or "".
    """

    def __init__(
        self,
        message: str,
        kind: str = "handler",
        role: str = "",
        worker: str = "",
        error_type: str = "",
        traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.message = message
        self.kind = kind
        self.role = role
        self.worker = worker
        self.error_type = error_type
        self.traceback = traceback

    def __str__(self) -> str:
        place = f" in role {self.role} on {self.worker}" if self.worker else ""
        cause = f"{self.error_type}: {self.message}" if self.error_type else self.message
        return f"{self.kind} failure{place}: {cause}\n{self.traceback}".rstrip()


class ProtocolError(DisaggError):
    """A peer sent bytes that are not a valid message or payload."""
