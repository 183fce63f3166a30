"""Progress reporting on standard error, since standard output is reserved for results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

LOG_INTERVAL_SECONDS = 10


@contextmanager
def show_progress(label: str, total: int | None, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note="")`. Draw a bar on a terminal, or else print a line every LOG_INTERVAL_SECONDS."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as progress_bar:
        task_id = progress_bar.add_task(label, total=total, completed=completed)
        last_log_time = time.monotonic()

        def advance_progress(count: int = 1, note: str = "") -> None:
            nonlocal completed, last_log_time
            completed += count
            progress_bar.update(task_id, completed=completed, description=f"{label} {note}")
            if not console.is_terminal and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                console.out(f"{label} {completed}/{total or '?'} {note}")

        yield advance_progress
