"""What the daemon knows about one job, and the one table of its moves."""

from typing import Literal

from disagg_transfer.basics import Entity
from disagg_transfer.daemon.memory.slots import Slot, Waiter
from disagg_transfer.daemon.transfer.inbound import Arrival
from disagg_transfer.wire.common import Failure, Seal, Timings
from disagg_transfer.wire.local import Finish
from disagg_transfer.wire.worker import Assign, Retry

JobState = Literal["arriving", "ready", "in_row", "open", "sealing", "over"]

# A job is ready once its inputs have been checked. In a row, the runner has it, behind its open one.
MOVES: dict[JobState, set[JobState]] = {
    "arriving": {"ready", "over"},
    "ready": {"open", "in_row", "over"},
    "in_row": {"open", "over"},
    "open": {"sealing", "over"},
    "sealing": {"over"},
    "over": set(),
}


class JobRecord(Entity):
    id: int
    assign: Assign
    assigned_at: float
    deadline: float
    timings: Timings
    state: JobState = "arriving"
    arrivals: list[Arrival] = []  # until the runners have it
    ready_at: float = 0.0
    checked_for: object = None  # the take for which its inputs were checked again
    unended: set[int] = set()  # ranks
    leases: list[int] = []
    cancelled_at: float | None = None
    stale: bool = False  # the controller has it on its books no longer
    verdict: tuple[Retry, Failure] | None = None  # set by the first rank that fails it
    verdict_at: float = 0.0
    finish: Finish | None = None  # rank 0's
    output_slots: list[list[Slot]] = []  # by chunk, as is the next
    seals: list[Seal] = []
    unsealed: int = 0
    # While the ranks agree on their Shards and the slot for them:
    pieces: dict[int, bytes] = {}  # by rank
    piece_calls: dict[int, int] = {}  # by link: waiting for the others' pieces
    calls: dict[int, int] = {}  # by link: waiting for the slot
    output_sizes: list[int] = []
    waiter: Waiter | None = None

    @property
    def doomed(self) -> bool:
        return self.cancelled_at is not None or self.verdict is not None

    def move(self, state: JobState) -> None:
        if state not in MOVES[self.state]:
            raise AssertionError(
                f"the job of {self.assign.request_id!r} cannot go from {self.state} to {state}"
            )
        self.state = state
