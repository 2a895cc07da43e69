"""Imports and builds a role's handler, and finds the mistakes that would fail every request."""

import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from importlib.machinery import PathFinder
from types import FunctionType, MethodType
from typing import Any

from disagg_transfer.runner.event_loop import HandlerLoop, let_asyncio_find_paused_loops

log = logging.getLogger("disagg_transfer.runner")

_MODE_DECORATORS = ("decorate_context", "decorate_autocast")  # the functions that torch wraps another in
_IDLE_DECORATOR = (
    "a torch decorator such as @torch.inference_mode() does nothing on an `async def`, since it ends before "
    "the body begins: use `with torch.inference_mode():` or the like inside {}"
)


class Handler:
    def __init__(self, found: Any, options: dict[str, Any], batch: int | None) -> None:
        self.batch = batch
        self.is_async = _is_async(_body(found))
        _check_decorators(found)
        self._loop: HandlerLoop | None = None
        if inspect.isclass(found):
            found = self._call(functools.partial(found, **options))
        elif options:
            raise TypeError("the role has `options`, which need a handler that is a class")
        if not callable(found):
            raise TypeError(f"{found!r} is neither a plain function nor a class with __call__")
        self.function: Callable[[Any], Any] = found
        self.flush = getattr(found, "flush", None)
        self.batch_key = getattr(found, "batch_key", None) if batch else None
        self._close = getattr(found, "close", None)
        _require_one_argument(found, "the handler", "a list of jobs" if batch else "the job")
        if self.batch_key:
            _require_one_argument(self.batch_key, "batch_key", "a job")
            if _is(self.batch_key, inspect.iscoroutinefunction):
                raise TypeError("batch_key cannot be async")
        if batch and (_is(found, inspect.isgeneratorfunction) or _is(found, inspect.isasyncgenfunction)):
            raise TypeError("with `batch`, a handler cannot yield; call `job.stream` on each job")

    def call_hook(self, hook: Callable[[], Any]) -> None:
        if inspect.isawaitable(result := self._call(hook)):
            self.wait(result)

    def close(self) -> None:
        try:
            if callable(self._close) and not _mismatch(self._close):  # else it is not meant for us
                self.call_hook(self._close)
        finally:
            if self._loop:
                self._loop.close()

    def wait(self, work: Awaitable[Any]) -> Any:
        """Runs it on the handler's one event loop."""
        return self._own_loop().run(work)

    def _call(self, function: Callable[[], Any]) -> Any:
        """An async handler's methods run on its loop's thread, between its tasks' steps."""
        return self._own_loop().call(function) if self.is_async else function()

    def _own_loop(self) -> HandlerLoop:
        if self._loop is None:
            self._loop = HandlerLoop()
        return self._loop


def find_handler(name: str, folder: str) -> Any:
    sys.path[:] = [folder, *(each for each in sys.path if each != folder)]
    let_asyncio_find_paused_loops()
    module, _, path = name.partition(":")
    top = module.partition(".")[0]
    if top in hidden_files(folder):
        taken = getattr(sys.modules.get(top), "__file__", None) or "one that is built into Python"
        raise ImportError(f"the module name {top!r} is taken by {taken}; rename your {top} in {folder}")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        standard = sys.stdlib_module_names.intersection(_files(folder))
        if clashes := ", ".join(sorted(standard.union(hidden_files(folder)))):
            error.add_note(f"Other modules have the same names as these in {folder}, so rename: {clashes}")
        raise


def _files(folder: str) -> dict[str, str]:
    """The modules there, by name."""
    names = (name.removesuffix(".py") for name in (os.listdir(folder) if os.access(folder, os.R_OK) else ()))
    specs = (PathFinder.find_spec(name, [folder]) for name in names if name.isidentifier())
    return {spec.name: spec.origin for spec in specs if spec and spec.origin and spec.name != "__main__"}


def hidden_files(folder: str) -> list[str]:
    """Those that an import would pass over, since Python has another module of that name."""
    return [
        name
        for name, file in _files(folder).items()
        if name in sys.builtin_module_names
        or (
            name in sys.modules
            and os.path.realpath(getattr(sys.modules[name], "__file__", None) or "") != os.path.realpath(file)
        )
    ]


def _body(found: Any) -> Any:
    """The function that a call reaches, through torch's decorators."""
    return _undecorated(_entry(found))


def _entry(found: Any) -> Any:
    """The function that a call reaches first, through a class and torch's modules."""
    if not (inspect.isroutine(found) or isinstance(found, functools.partial)):
        is_module = found.__class__.__call__ is getattr(sys.modules.get("torch.nn"), "Module", type).__call__
        found = getattr(found, "forward" if is_module and not inspect.isclass(found) else "__call__", found)
    return found


def _undecorated(function: Any) -> Any:
    """Without torch's decorators. Others may change the arguments, or run a coroutine themselves."""
    if inspect.ismethod(function):
        return MethodType(_undecorated(function.__func__), function.__self__)
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


def _is(found: Any, kind: Callable[[Any], bool]) -> bool:
    return kind(_body(found))


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _check_decorators(found: Any) -> None:
    """The other functions of its classes and its module get only a warning, as no job may call them."""
    if _has_idle_decorator(entry := _entry(found)):
        raise TypeError(_IDLE_DECORATOR.format(getattr(entry, "__qualname__", "the handler")))
    classes = (found if inspect.isclass(found) else type(getattr(found, "__self__", found))).__mro__
    module = sys.modules.get(getattr(found, "__module__", ""))
    for owner in (*classes, module):
        for member in list(getattr(owner, "__dict__", {}).values()):
            if type(member) is FunctionType and _has_idle_decorator(member):
                log.warning("%s", _IDLE_DECORATOR.format(member.__qualname__))


def _has_idle_decorator(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    outermost = inspect.unwrap(function, stop=_is_mode_decorator)
    return _is_mode_decorator(outermost) and _is_async(_undecorated(outermost))


def _is_mode_decorator(function: Any) -> bool:
    return hasattr(function, "__code__") and function.__code__.co_name in _MODE_DECORATORS


def _mismatch(function: Any, *arguments: Any) -> str | None:
    try:
        signature = inspect.signature(_body(function), follow_wrapped=False)
    except (TypeError, ValueError):  # it is written in C
        return None
    try:
        signature.bind(*arguments)
    except TypeError:
        return f"({', '.join(signature.parameters)})"
    return None


def _require_one_argument(function: Any, what: str, argument: str) -> None:
    if parameters := _mismatch(function, None):
        raise TypeError(f"{what} must take one argument, {argument}, and it takes {parameters}")
