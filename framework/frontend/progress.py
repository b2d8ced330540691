"""A progress bar on standard error, or in a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int, shown: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the count done.

    With `shown=None`, the bar appears only in a terminal or a notebook, and for several items.
    """
    from rich import progress  # slow to import, and a server does without it
    from rich.console import Console

    console = Console(stderr=True)
    if shown is None:
        shown = total > 1 and (console.is_terminal or console.is_jupyter)
    if not shown:
        yield lambda done: None
        return
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress("Requests", *columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
