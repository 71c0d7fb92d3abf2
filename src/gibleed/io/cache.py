"""Memoisation for a process that checks the same data repeatedly, such as the workbench.

A result is stored under a fingerprint of the content of all arguments, so there is nothing to invalidate. Outside
`use_cache`, a memoised function is an ordinary call.
"""

import hashlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import date, time
from functools import wraps
from pathlib import PurePath
from typing import Any, ParamSpec, TypeVar

import numpy as np
import polars as pl
from pydantic import BaseModel

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SCALAR_TYPES = (str, int, float, type(None), np.generic, PurePath, date, time)
# A result outlives this many generations without a use, so that undoing an edit recomputes nothing.
_MAX_UNUSED_GENERATION_COUNT = 2


@dataclass(eq=False)
class _Entry:
    result: Any = None
    generation: int = 0
    # The entries of the memoised calls that computing `result` made.
    dependencies: list["_Entry"] = field(default_factory=list)


class ResultCache:
    """The results of memoised calls. Threads may share it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[object, bytes], _Entry] = {}
        self._generation = 0

    def evict_unused(self) -> None:
        """End a generation, and drop the results that no call in the latest generations has used."""
        for key, entry in self._entries.copy().items():
            if self._generation - entry.generation > _MAX_UNUSED_GENERATION_COUNT:
                self._entries.pop(key, None)
        self._generation += 1

    def get_or_compute(self, key: tuple[object, bytes], compute: Callable[[], Result], caller: _Entry) -> Result:
        """Return the result stored under `key`, or else that of `compute`, and record it as used by `caller`."""
        entry = self._entries.get(key)
        if entry is None:
            entry = _Entry()
            with _activate(self, entry):
                entry.result = compute()
        self._mark_used(entry)
        self._entries[key] = entry
        caller.dependencies.append(entry)
        return entry.result

    def _mark_used(self, entry: _Entry) -> None:
        entry.generation = self._generation
        for dependency in entry.dependencies:
            self._mark_used(dependency)


# The cache in use, and the entry that is being computed.
_active_call: ContextVar[tuple[ResultCache, _Entry] | None] = ContextVar("active_call", default=None)
# By the `id` of each live immutable object that has been an argument.
_fingerprints_by_id: dict[int, str] = {}


@contextmanager
def use_cache(cache: ResultCache) -> Iterator[None]:
    """Store in `cache` the results of the memoised calls that this thread makes within the block."""
    with _activate(cache, _Entry()):
        yield


@contextmanager
def _activate(cache: ResultCache, entry: _Entry) -> Iterator[None]:
    token = _active_call.set((cache, entry))
    try:
        yield
    finally:
        _active_call.reset(token)


def memoize(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a pure `function`. Callers must modify neither its result nor a frozen object that they passed to it."""

    @wraps(function)
    def call_function(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if (active_call := _active_call.get()) is None:
            return function(*arguments, **keywords)
        cache, caller = active_call
        key = (function, hashlib.sha256(compute_fingerprint((arguments, keywords)).encode()).digest())
        return cache.get_or_compute(key, lambda: function(*arguments, **keywords), caller)

    return call_function


def compute_fingerprint(value: object) -> str:
    """Return a text that differs between values of different content, or raise TypeError for an unsupported type.

    A frozen dataclass with `eq=False` is identified by the object and not by its fields.
    """
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)
    if fingerprint := _fingerprints_by_id.get(id(value)):
        return fingerprint
    if isinstance(value, tuple | list):
        return f"[{','.join(map(compute_fingerprint, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(map(compute_fingerprint, value.items()))}}}"
    if isinstance(value, Set):
        return f"<{','.join(sorted(map(compute_fingerprint, value)))}>"
    content, is_immutable = _serialize_object(value)
    fingerprint = f"{type(value).__qualname__}:{hashlib.sha256(content).hexdigest()}"
    if is_immutable:
        _fingerprints_by_id[id(value)] = fingerprint
        weakref.finalize(value, _fingerprints_by_id.pop, id(value), None)
    return fingerprint


def _serialize_object(value: Any) -> tuple[bytes, bool]:
    """Return bytes that determine the content of `value`, and whether that content is fixed."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return (
            f"{value.dtype.str}{value.shape}".encode() + value.tobytes(),
            value.flags.owndata and not value.flags.writeable,
        )
    if isinstance(value, pl.Series):
        return str(value.dtype).encode() + value.hash().to_numpy().tobytes(), True
    if isinstance(value, BaseModel) and value.model_config.get("frozen"):
        return repr((value.__dict__, value.__pydantic_private__)).encode(), True
    if is_dataclass(value) and (options := value.__dataclass_params__).frozen:  # type: ignore[union-attr]
        if not options.eq:
            return uuid.uuid4().bytes, True
        return compute_fingerprint([getattr(value, item.name) for item in fields(value)]).encode(), True
    raise TypeError(
        f"A memoised function received a {type(value).__name__}; expected a scalar, a container, an array or a frozen "
        "object."
    )
