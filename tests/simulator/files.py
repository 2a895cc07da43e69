"""The files that runners are loaded from."""


class Files:
    """A role's code is a scheme and a revision. Codes of different schemes do not fit each other."""

    def __init__(self):
        self._scheme = 0
        self._revisions = {}
        self.scheme_of_run = {}  # by job

    def read(self, role):
        return f"{self._scheme}.{self._revisions.get(role, 0)}"

    def edit_every_role(self):
        self._scheme += 1

    def edit(self, role):
        self._revisions[role] = self._revisions.get(role, 0) + 1

    def check(self, offer, code, earlier_runs):
        """`code` is empty for a runner that attaches by itself. It fits all, and passes its inputs' on."""
        schemes = {self.scheme_of_run.get(run) for run in earlier_runs} | {code.partition(".")[0]}
        schemes -= {None, ""}
        assert len(schemes) <= 1, f"{offer.request_id} mixes two versions"
        self.scheme_of_run[offer.job] = max(schemes, default=None)
