"""Checks a model's own paged cache around each forward pass."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from types import EllipsisType
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import msgspec
import numpy as np

from disagg_transfer.cache.digests import Digester, Numbers, Reading
from disagg_transfer.cache.layout import address_of, layers_of
from disagg_transfer.cache.records import Records
from disagg_transfer.cache.tables import Table, page_numbers
from disagg_transfer.config import values
from disagg_transfer.errors import DisaggError
from disagg_transfer.system.limits import ID_CHARACTERS, MIB
from disagg_transfer.system.logs import about
from disagg_transfer.wire.common import Violation, sendable

log = logging.getLogger(__name__)

Budget = int | None | EllipsisType
_OnResult = Callable[[Numbers], None]  # takes the digests once they have been computed

_HOST_BUDGET_BYTES = MIB
_GPU_BUDGET_BYTES = 64 * MIB
_SWEEP_EVERY_STEPS = 8
_SUMMARY_EVERY_S = 60.0
_KEPT_VIOLATIONS = 1000


@dataclass(eq=False, slots=True)
class Check:
    job: Any
    table: Table
    to_read: Numbers | None  # None leaves the choice to the step's budget
    failed: bool = False
    wrong_at: int | None = None  # the first position that its table misplaces


class _PendingReading(NamedTuple):
    step: int
    reading: Reading
    on_result: _OnResult


_Canary = TypeVar("_Canary", bound="CacheCanary")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def locked(
    method: Callable[Concatenate[_Canary, _Arguments], _Result],
) -> Callable[Concatenate[_Canary, _Arguments], _Result]:
    """Holds the canary's lock during the method, since a job may end on another thread than the model's."""

    @wraps(method)
    def call(canary: _Canary, /, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with canary._lock:
            return method(canary, *arguments, **options)

    return call


class CacheCanary:
    """Finds damaged pages and wrong block tables in a model's own paged KV cache.

        for request in batch:
            canary.check(request.pages, request.tokens, request.job)
        forward(batch)
        for request in batch:
            canary.seal(request.pages, request.tokens)
        failed = canary.step()  # hand on no token of these jobs

    In a pipeline, get one from `job.watch_cache` or `runner.watch_cache`, which also has failed jobs run
    again. A canary that you make yourself only reports them. On a GPU, call it with the model's CUDA stream
    current. See docs/cache-canary.md.
    """

    def __init__(
        self,
        cache: Any,
        *,
        page_tokens: int,
        dim: int = 0,
        token_dim: int | None = None,
        budget: Budget = ...,
        mode: str = "raise",
    ) -> None:
        """Watches a cache, which must stay at the same place in memory.

        Args:
            cache: A tensor or array, or a list, tuple or dict of them, on the CPU or on CUDA devices.
            page_tokens: How many tokens one page holds.
            dim: The dimension of the pages.
            token_dim: The dimension of a page's tokens. Needed if several have the length `page_tokens`.
            budget: The bytes that one step may read for its checks, or None to read them all. The default is
                1 MiB, or 64 MiB on a GPU.
            mode: With "raise", `check` and `step` report the jobs that use bad pages; neither raises for
                that. "log" only records the violations, and "off" checks nothing.

        Raises:
            ValueError: The cache does not have that layout, or another argument is invalid.
        """
        self._layers, self._tensors = layers_of(cache, dim, page_tokens, token_dim)
        try:
            self._mode = values.choice("raise", "log", "off")(mode)
        except ValueError as error:
            raise ValueError(f"mode={mode!r}: {error}") from None
        self._lock = threading.RLock()
        self._addresses = list(map(address_of, self._tensors))
        self._digester = Digester(self._layers)
        self._records = Records(self._layers[0].pages, page_tokens, len(self._layers))
        default_bytes = _GPU_BUDGET_BYTES if self._digester.on_gpu else _HOST_BUDGET_BYTES
        self._pages_per_step = self._in_pages(default_bytes if budget is ... else budget)
        sweep_bytes = budget if isinstance(budget, int) else default_bytes
        self._pages_per_sweep = self._in_pages(sweep_bytes) or 1
        self._checks: list[Check] = []  # the checks of this step
        self._readings: deque[_PendingReading] = deque()
        self._taken: list[tuple[int, _OnResult]] = []  # counts of tokens that were copied but not digested
        # The arguments and the table of each `seal`, by its last page, in this step and in the one before.
        self._sealed: dict[int, tuple[object, Table]] = {}
        self._sealed_before: dict[int, tuple[object, Table]] = {}
        self._failed: dict[int, Any] = {}  # the jobs that `step` has yet to return, by their id
        self._violations: deque[Violation] = deque(maxlen=_KEPT_VIOLATIONS)
        self._counts = Counter(
            dict.fromkeys(("steps", "checks", "sealed_tokens", "verified_bytes", "violations"), 0)
        )
        self._summary_at = time.monotonic() + _SUMMARY_EVERY_S

    @property
    def violations(self) -> list[dict[str, Any]]:
        """The last 1,000 findings, oldest first. Each has a `kind`, `request_id`, `layer` and `page`."""
        return [msgspec.structs.asdict(violation) for violation in self._violations]

    @property
    def damaged_pages(self) -> frozenset[int]:
        """The pages that are damaged, or were computed from a damaged page. Empty unless `mode` is "raise".

        Every check of these pages fails until you `forget` them, so drop them from your prefix cache.
        """
        return frozenset(self._records.damaged if self._mode == "raise" else ())

    @property
    def statistics(self) -> dict[str, int]:
        """Counts of `steps`, `checks`, `sealed_tokens`, `verified_bytes`, `violations` and `sealed_pages`.

        `sealed_pages` is the number now. The others are totals since the canary was made.
        """
        return {**self._counts, "sealed_pages": len(self._records.sealed)}

    @locked
    def seal(self, pages: Any, tokens: Any, *, start: int = 0) -> None:
        """Records that these pages now hold these tokens.

        Call it as soon as pages are loaded, and after every forward pass, before `step` or `job.finish`.

        Args:
            pages: The request's block table: its page numbers in order, on the host.
            tokens: All the request's token ids so far, on the host.
            start: For a sliding window, the position of the first token that is still held. `pages` then
                begins with that token's page.

        Raises:
            ValueError: A page lies outside the cache, or the pages are too few for the tokens.
        """
        table = self._table(pages, tokens, start)
        self._seal(table)
        if type(pages) is list and type(tokens) is list and pages and self._checks:
            arguments = (pages.copy(), tokens.copy(), start)
            self._sealed[pages[-1]] = (arguments, table)

    @locked
    def check(
        self, pages: Any, tokens: Any, job: Any = None, *, start: int = 0, budget: Budget = ...
    ) -> bool:
        """Checks that these pages still hold these tokens. Call it before each forward pass.

        The block table is checked at once. The pages' bytes are read by `step`, within the budget.

        Args:
            pages: The request's block table: its page numbers in order, on the host.
            tokens: The token ids that those pages should hold, on the host.
            job: What `step` returns if this check fails. In a pipeline, pass the Job.
            start: For a sliding window, the position of the first token that is still held.
            budget: The bytes to read for this check alone, or None to read all its pages. By default it
                shares the step's budget.

        Returns:
            False if the check has already failed. Leave that job out of the batch, or it may write to other
            requests' pages. After True, `step` may still find damage.

        Raises:
            ValueError: A page lies outside the cache, or the pages are too few for the tokens.
        """
        table = self._table_sealed(pages, tokens, start) or self._table(pages, tokens, start)
        records = self._records
        to_read = None
        if budget is not ...:
            count = self._in_pages(budget)
            to_read = table.pages if count is None else records.longest_unread(table.pages, count)
        if self._mode == "off":
            return True
        check = Check(job, table, to_read)
        self._add(check)
        wrong = records.chains[table.slots] != table.chains
        if np.count_nonzero(wrong):
            self._on_wrong_table(check, int(wrong.argmax()))
        else:
            records.rely_on(table.slots)
            self._refuse_damaged(check)
        return not check.failed

    @locked
    def forget(self, pages: Any) -> None:
        """Forgets what these pages hold. Call it with their numbers when they go back to the allocator."""
        numbers = page_numbers(pages, self._records.page_count)
        if self._pages_per_step is None:
            self._read(numbers, self._open_checks())
        elif checks := self._open_checks():  # this is the last chance to read the pages for these checks
            checked_pages = np.concatenate([check.table.pages for check in checks])
            self._read(np.intersect1d(numbers, checked_pages), checks)
        self._records.forget(numbers)

    @locked
    def step(self) -> list[Any]:
        """Reads pages within the budget, and returns the jobs whose checks have failed since the last step.

        Call it once in each turn of your loop, after that turn's seals and before you hand on its tokens.
        Hand on no token of the returned jobs. On a GPU, damaged bytes may be reported one step later, so that
        this call need not wait for the device.

        Raises:
            DisaggError: The cache has been freed or moved.
        """
        self._read_checked()
        if self._counts["steps"] % _SWEEP_EVERY_STEPS == 0 or not self._checks:
            self._read(self._records.longest_unread(pages=None, count=self._pages_per_sweep))
        self._collect(through_step=self._counts["steps"] - 1)
        self._counts["steps"] += 1
        self._checks = []
        self._sealed_before = self._sealed
        self._sealed = {}
        self._records.step += 1
        if time.monotonic() > self._summary_at and self._mode != "off":
            self._summary_at = time.monotonic() + _SUMMARY_EVERY_S
            summary = ", ".join(f"{count} {name}" for name, count in self.statistics.items())
            log.info("cache canary: %s", summary)
        failed = self._failed
        self._failed = {}
        return list(failed.values())

    def _table(self, pages: Any, tokens: Any, start: int) -> Table:
        return Table.of(pages, tokens, start, self._records.page_count, self._records.page_tokens)

    def _table_sealed(self, pages: Any, tokens: Any, start: int) -> Table | None:
        """A check mostly repeats the last seal, and comparing lists is quicker than laying them out."""
        if type(pages) is list and type(tokens) is list and pages and type(pages[-1]) is int:
            arguments, table = self._sealed_before.get(pages[-1], (None, None))
            # Comparing lists of arrays raises, and `Table.of` has a better error for those.
            with suppress(ValueError, RuntimeError):
                return table if arguments == (pages, tokens, start) else None
        return None

    def _in_pages(self, budget: int | None) -> int | None:
        if budget is not None and (type(budget) is not int or budget < 0):
            raise ValueError(f"budget must be a number of bytes or None, and is {budget!r}")
        if budget is None or budget == 0:
            return budget
        page_bytes = self._digester.token_bytes * self._records.page_tokens
        return max(budget // page_bytes, 1)

    def _open_checks(self) -> list[Check]:
        return self._checks.copy()

    def _add(self, check: Check) -> None:
        self._checks.append(check)
        self._counts["checks"] += 1

    def _refuse_damaged(self, check: Check) -> None:
        if not self._records.damaged:
            return
        if bad := self._records.damaged.intersection(check.table.pages.tolist()):
            violation = Violation(
                "page_bytes", page=min(bad), expected="a sound page", found="earlier damage"
            )
            self._fail_check(check, violation)

    def _seal(self, table: Table) -> None:
        if self._mode == "off":
            return
        # A wrong table would put its own names on other requests' pages.
        for check in self._checks:
            if check.wrong_at is not None and check.table.at(check.wrong_at) == table.at(check.wrong_at):
                return
        slots, overwritten = self._records.write(table)
        if len(slots):
            self._counts["sealed_tokens"] += len(slots)
            self._digest(slots, partial(self._records.store_digests, slots))
        if len(overwritten) == 0:
            return
        for check in self._checks:
            if check.failed:
                continue
            touched = np.isin(check.table.slots, overwritten)
            if touched.any():
                self._on_overwritten(check, table, int(touched.argmax()))

    def _on_overwritten(self, check: Check, sealed: Table, index: int) -> None:
        """A slot has changed hands between a check and the end of its step."""
        table = check.table
        was_taken_back = self._records.chains[table.slots[index]] == table.chains[index]
        if was_taken_back:
            self._on_wrong_table(check, index)
            self._condemn([int(table.slots[index]) // self._records.page_tokens])
            return
        # A request overwrites its own tokens when it rolls back, and when its window slides round a ring.
        may_be_own_doing = index > 0 or sealed.start > table.start
        if not (may_be_own_doing and table.agrees_with(sealed)):
            self._on_wrong_table(check, index)

    def _read_checked(self) -> None:
        chosen = [check.to_read for check in self._checks if check.to_read is not None]
        if shared := [check.table.pages for check in self._checks if check.to_read is None]:
            pages = np.concatenate(shared)
            count = self._pages_per_step
            chosen.append(pages if count is None else self._records.longest_unread(pages, count))
        if chosen:
            self._read(np.concatenate(chosen))

    def _read(self, pages: Numbers, checks: list[Check] | None = None) -> None:
        records = self._records
        sealed = [page for page in dict.fromkeys(pages.tolist()) if page in records.sealed]
        records.note_read(sealed)
        slots = records.slots_of(np.array([page for page in sealed if page not in records.damaged], np.int64))
        if len(slots):
            lives = records.lives[slots // records.page_tokens]
            if checks is None:
                checks = self._checks
            self._digest(slots, partial(self._compare, slots, lives, checks))

    def _digest(self, slots: Numbers, on_result: _OnResult) -> None:
        if list(map(address_of, self._tensors)) != self._addresses:
            raise DisaggError("the watched cache has been freed or moved; watch it again")
        pages, tokens = np.divmod(slots, self._records.page_tokens)
        self._digester.take(pages, tokens)
        self._taken.append((len(slots), on_result))

    def _await(self, reading: Reading, on_result: _OnResult) -> None:
        self._readings.append(_PendingReading(self._counts["steps"], reading, on_result))

    def _collect(self, through_step: int) -> None:
        """Hands on the readings that are ready, and waits for those of `through_step` and earlier.

        They go in order, so that a page's seal is recorded before a later reading is compared with it.
        """
        if self._taken:
            self._await(self._digester.digest(), partial(_share_out, self._taken))
            self._taken = []
        while self._readings:
            oldest = self._readings[0]
            if oldest.step > through_step and not oldest.reading.is_ready():
                break
            self._readings.popleft()
            oldest.on_result(oldest.reading.result())

    def _compare(self, slots: Numbers, lives: Numbers, checks: list[Check], found: Numbers) -> None:
        records = self._records
        self._count_verified(len(slots) * self._digester.token_bytes)
        differs = found != records.digests[slots]
        first_by_page = {}
        for index in reversed(np.flatnonzero(differs.any(axis=1)).tolist()):
            first_by_page[int(slots[index]) // records.page_tokens] = index
        for page, index in first_by_page.items():
            if page in records.damaged:
                continue
            slot = slots[index]
            layer = int(differs[index].argmax())
            violation = Violation(
                "page_bytes",
                layer=self._layers[layer].name,
                page=page,
                offset=int(slot % records.page_tokens),
                expected=hexadecimal(records.digests[slot, layer]),
                found=hexadecimal(found[index, layer]),
            )
            still_in_use = records.lives[page] == lives[index]
            if still_in_use:
                self._on_damage(violation, [*checks, *self._checks])
                self._condemn([page])
            else:
                self._on_damage(violation, checks)

    def _count_verified(self, size: int) -> None:
        self._counts["verified_bytes"] += size

    def _condemn(self, pages: list[int]) -> None:
        if self._mode == "raise":
            self._records.condemn(pages)
        else:  # the pages are marked only so that each is reported once
            self._records.damaged.update(pages)

    def _on_damage(self, violation: Violation, checks: list[Check]) -> None:
        users = [check for check in checks if violation.page in check.table.pages]
        self._report(violation, next((check.job for check in users if check.job is not None), None))
        for check in users:
            self._fail_check(check, violation)

    def _on_wrong_table(self, check: Check, index: int) -> None:
        table = check.table
        page, offset = divmod(int(table.slots[index]), self._records.page_tokens)
        held = self._records.chains[table.slots[index]]
        violation = Violation(
            "page_table",
            page=page,
            offset=offset,
            expected=f"the request's tokens up to position {table.start + index}",
            found="other tokens" if held else "a place that was never sealed, or was forgotten",
        )
        if self._mode == "raise":
            check.wrong_at = table.start + index
        self._report(violation, check.job)
        for each in self._checks:  # checks that share the page may have passed before it changed hands
            if each.table.at(table.start + index) == table.at(table.start + index):
                self._fail_check(each, violation)

    def _report(self, violation: Violation, job: Any) -> None:
        request_id = "" if job is None else str(getattr(job, "request_id", job))
        violation.request_id = sendable(request_id, ID_CHARACTERS)
        violation.time = time.time()
        violation.layer = sendable(violation.layer, ID_CHARACTERS)
        self._violations.append(violation)
        self._counts["violations"] += 1
        log.error("%s", violation, extra=about(violation.request_id))

    def _fail_check(self, check: Check, violation: Violation) -> None:
        if self._mode == "raise" and not check.failed:
            check.failed = True
            self._fail(check.job, violation)

    def _fail(self, job: Any, violation: Violation) -> None:
        if job is not None:
            self._failed[id(job)] = job


def _share_out(takers: list[tuple[int, _OnResult]], digests: Numbers) -> None:
    for count, on_result in takers:
        on_result(digests[:count])
        digests = digests[count:]


def hexadecimal(digest: Any) -> str:
    return f"{int(digest) % 2**64:016x}"
