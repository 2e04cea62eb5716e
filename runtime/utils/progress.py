"""Progress indicators on stderr, which appear only on a terminal, and only after a delay."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import Any, TypeVar

ItemT = TypeVar("ItemT")

DISPLAY_DELAY_S = 1.0


def create_progress_bar(
    title: str, unit: str, total: int | None = None, items: Iterable[object] | None = None, **options: float | str
) -> Any:
    """Create a progress bar, which is disabled unless stderr is a terminal.

    Args:
        title: The text before the bar.
        unit: The singular name of one item.
        total: The number of items, if known.
        items: An iterable to wrap. If None, call `update` on the result.
        **options: Passed to `tqdm`.

    Returns:
        The `tqdm` instance.
    """
    from tqdm import tqdm

    options = {"delay": DISPLAY_DELAY_S} | options
    return tqdm(items, title, total, unit=f" {unit}s", leave=False, disable=not _is_terminal(), **options)


def track_progress(items: Iterable[ItemT], title: str, unit: str, total: int | None = None) -> Iterator[ItemT]:
    """Iterate with a progress bar that is created only after `DISPLAY_DELAY_S`.

    Every gallery update calls this function, so a short iteration must not incur the cost of importing tqdm.

    Args:
        items: The iterable to wrap.
        title: The text before the bar.
        unit: The singular name of one item.
        total: The number of items. Defaults to the length of `items`, if it has one.

    Yields:
        Each item, once.
    """
    iterator = iter(items)
    start_time = time.monotonic()
    for completed_count, item in enumerate(iterator, 1):
        yield item
        if time.monotonic() - start_time > DISPLAY_DELAY_S:
            yield from create_progress_bar(
                title, unit, total or length_hint(items) or None, iterator, initial=completed_count, delay=0
            )


@contextmanager
def show_elapsed_time(title: str) -> Iterator[None]:
    """Display the elapsed time of a block that has no countable steps, if stderr is a terminal.

    Args:
        title: The text before the time.
    """

    def refresh_display() -> None:
        while not finished.wait(0.5):
            bar.update()

    finished = threading.Event()
    with create_progress_bar(title, "step", bar_format="{desc}: {elapsed}") as bar:
        refresh_thread = threading.Thread(target=refresh_display)
        refresh_thread.start()
        try:
            yield
        finally:
            finished.set()
            refresh_thread.join()


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
