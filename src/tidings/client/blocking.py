"""Calls asynchronous objects from synchronous code, so that each publisher is implemented only once."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self


class Closeable(Protocol):
    async def close(self) -> None: ...


class EventLoopThread[T: Closeable]:
    """Runs an event loop in a daemon thread. The thread closes `target` before it stops."""

    def __init__(self, target: T) -> None:
        self.target, self.process_id = target, os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stop_requested = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="tidings", daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        async def close_when_stopped() -> None:
            await self._stop_requested.wait()
            await self.target.close()

        asyncio.run(close_when_stopped(), loop_factory=lambda: self._loop)

    def run[R](self, coroutine: Coroutine[Any, Any, R]) -> R:
        """Block until `coroutine` returns. A KeyboardInterrupt cancels it."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def stop(self) -> None:
        if self.process_id != os.getpid():
            _inherited_threads.append(self)
            return
        self._loop.call_soon_threadsafe(self._stop_requested.set)
        if threading.current_thread() is not self._thread:  # a finalizer can run in any thread
            self._thread.join()


# The `EventLoopThread` objects that this process inherited through a fork. This list prevents their garbage
# collection, which would close sockets that the parent process still uses.
_inherited_threads: list[object] = []


class BlockingAdapter[T: Closeable]:
    """The base class of the synchronous publishers. An instance is thread-safe and usable after a fork."""

    def __init__(self, create_target: Callable[[], T]) -> None:
        self._create_target = create_target
        self._thread: EventLoopThread[T] | None = None
        self._stop_thread: Callable[[], object] = lambda: None
        self._locks_by_process_id: dict[int, threading.Lock] = {}
        create_target()  # validates the arguments now; a target connects only when it is used

    def _get_lock(self) -> threading.Lock:
        """Return this process's lock. A forked child could inherit its parent's lock while it is held."""
        return self._locks_by_process_id.setdefault(os.getpid(), threading.Lock())

    def _run[R](self, call: Callable[[T], Coroutine[Any, Any, R]]) -> R:
        with self._get_lock():
            if self._thread is None or self._thread.process_id != os.getpid():
                self._thread = EventLoopThread(self._create_target())
                self._stop_thread = weakref.finalize(self, self._thread.stop)
            thread = self._thread
        return thread.run(call(thread.target))

    def close(self) -> None:
        """Close the connections. They are also closed on garbage collection and at interpreter exit."""
        with self._get_lock():
            self._thread = None
            self._stop_thread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
