"""Read an iterator in the background, a bounded number of items ahead."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")

# Closing waits this long for a read in progress. A dataset may block for ever.
_CLOSE_SECONDS = 1.0


class Prefetcher(Generic[Item]):
    """If `items` raises, the exception is the last item."""

    def __init__(self, items: Iterator[Item], depth: int) -> None:
        self._ready: deque[Item | BaseException] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._fill, args=(items, depth), name="meshloom-infeed", daemon=True)
        self._thread.start()

    def peek(self) -> Item | BaseException:
        """The next item, which stays the next until `pop`, so that an interruption loses nothing."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._closed)
            return ValueError("The infeed is closed.") if self._closed else self._ready[0]

    def pop(self) -> None:
        with self._changed:
            self._ready.popleft()
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_SECONDS)
        self._ready.clear()

    def _fill(self, items: Iterator[Item], depth: int) -> None:
        item: Item | BaseException | None = None
        while not isinstance(item, BaseException):
            with self._changed:
                self._changed.wait_for(lambda: len(self._ready) < depth or self._closed)
                if self._closed:
                    return
            try:
                item = next(items)
            except BaseException as error:
                item = error
            with self._changed:
                self._ready.append(item)
                self._changed.notify_all()
