"""The terminal: messages and progress go to stderr, results to stdout."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.table import Table

from pseudosig_cli import events
from pseudosig_cli.formatting import escape_control_characters

LOG_INTERVAL = 30.0  # seconds between progress lines when stderr is not a terminal

# Without markup, a user's "[red]" stays text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


def _escape(text: str) -> str:
    return escape_control_characters(text, allowed="\n")


def print_message(text: str, style: str | None = None) -> None:
    stderr.print(_escape(text), style=style, soft_wrap=not stderr.is_terminal)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    cells = [[_escape(str(cell)) for cell in row] for row in rows]
    for title in header or [""] * len(cells[0]):
        table.add_column(_escape(title), overflow="fold")
    for row in cells:
        table.add_row(*row)
    stdout.print(table)


@contextmanager
def render_progress() -> Iterator[None]:
    """Render events as one live bar, or as one log line per LOG_INTERVAL."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=stderr,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task("", detail="", visible=False)
    current_task = ""
    last_log_time = time.monotonic()

    def render_event(event: events.Event) -> None:
        nonlocal task, current_task, last_log_time
        if isinstance(event, events.MessageEvent):
            print_message(event.text)
            return
        if event.task != current_task:
            bar.remove_task(task)
            task = bar.add_task(_escape(event.task), total=event.total, completed=int(event.done), detail="")
            current_task = event.task
        bar.update(task, completed=event.done, total=event.total, detail=_escape(event.detail))
        if bar.disable and time.monotonic() - last_log_time > LOG_INTERVAL:
            percentage = f"{event.done / event.total:.0%}" if event.total else f"{event.done:,.0f}"
            remaining_seconds = bar.tasks[0].time_remaining
            remaining = f"{remaining_seconds:.0f} s left" if remaining_seconds else ""
            print_message(", ".join(filter(None, [f"{event.task}: {percentage}", remaining, event.detail])))
            last_log_time = time.monotonic()

    with bar, events.register_listener(render_event):
        yield
