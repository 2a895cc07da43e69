"""What the controller's core and the daemon's are both built from."""

import random
from collections.abc import Iterator

import msgspec


class Entity(msgspec.Struct, eq=False):
    """A record that changes, and is told from others by its identity."""

    def __repr__(self) -> str:
        """Only plain fields. Records refer to each other, and spelling all that out can fill the memory."""
        fields = {name: getattr(self, name) for name in self.__struct_fields__}
        plain = (
            f"{name}={value!r}" for name, value in fields.items() if isinstance(value, int | float | str)
        )
        return f"{type(self).__name__}({', '.join(plain)})"


class Clock(Entity):
    """The time of the event that a core is handling. Only the core sets it."""

    now: float = 0.0
    epoch: float = 0.0  # added to `now`, it gives the time of day

    def number_above(self, last: int) -> int:
        """A number above `last`. It follows the time of day, so it is also above an earlier process's."""
        return max(int((self.epoch + self.now) * 1000), last + 1)


class Ids(Iterator[int]):
    """Ids that start at random, so that none is mistaken for an id from another process or start."""

    def __init__(self, source: random.Random) -> None:
        self._last = source.getrandbits(62)

    def __next__(self) -> int:
        self._last += 1
        return self._last

    def skip_past(self, id: int) -> None:
        self._last = max(self._last, id)
