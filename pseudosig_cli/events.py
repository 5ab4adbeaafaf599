"""Message and progress events of long-running operations. Only `cli` prints."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class MessageEvent:
    """A notice for the user."""

    text: str


@dataclass(frozen=True)
class ProgressEvent:
    """`done` units of `task` are finished; `total` is None while unknown."""

    task: str
    done: float
    total: float | None
    detail: str = ""


Event = MessageEvent | ProgressEvent
Listener = Callable[[Event], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def emit_event(event: Event) -> None:
    if listener := _listener.get():
        listener(event)


@contextmanager
def register_listener(listener: Listener | None) -> Iterator[None]:
    """Send every event inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def redirect_messages(receive: Callable[[MessageEvent], None]) -> AbstractContextManager[None]:
    """Send message events inside the block to `receive`, and forward progress events."""
    forward = _listener.get() or (lambda _: None)
    return register_listener(lambda event: receive(event) if isinstance(event, MessageEvent) else forward(event))


def suppress_messages() -> AbstractContextManager[None]:
    return redirect_messages(lambda _: None)
