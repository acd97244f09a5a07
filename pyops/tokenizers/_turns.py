"""Sharing one Rust tokenizer between threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """A lock that any number of threads hold together, as long as they ask for the same settings.

    transformers stores a call's truncation and padding in the Rust tokenizer and then encodes with the GIL released,
    so a call with other settings would silently change the result. Threads are served in turn; one may enter again.
    """

    def __init__(self) -> None:
        self._door = threading.Lock()  # a waiting thread holds it, so that later ones cannot overtake
        self._lock = threading.Lock()
        self._emptied = threading.Condition(self._lock)
        self._inside: list[int] = []
        self._settings: object = None

    def enter(self, settings: object) -> None:
        thread = threading.get_ident()
        if thread in self._inside:
            self._inside.append(thread)
            return
        with self._door, self._lock:
            while self._inside and self._settings != settings:
                self._emptied.wait()
            self._settings = settings
            self._inside.append(thread)

    def leave(self) -> None:
        with self._lock:
            self._inside.remove(threading.get_ident())
            if not self._inside and self._door.locked():
                self._emptied.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A turn that no other thread shares."""
        self.enter(object())
        try:
            yield
        finally:
            self.leave()
