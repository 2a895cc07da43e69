"""How far a long run has got."""


class Progress:
    """Tells nobody. A subclass may show it."""

    def begin(self, label: str, steps: int) -> None:
        """The next part of the run starts."""

    def advance(self, steps: int = 1) -> None:
        """That part has got further."""
