"""Running blocking calls in daemon threads.

`asyncio.to_thread` and `ThreadPoolExecutor` do not fit a study. The interpreter joins their threads
at exit, so after Ctrl-C a long call, such as a download or a user's function, would keep the
process alive. The default pool also has at most 32 threads, and each executor blocks one or two.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


def start_daemon_thread[T, *Args](function: Callable[[*Args], T], *args: *Args) -> Future[T]:
    """Start `function(*args)` in a new daemon thread, and return a future of its result."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def run_in_thread[T, *Args](function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
    """Start `function(*args)` in a daemon thread immediately, and return an awaitable result."""
    return asyncio.wrap_future(start_daemon_thread(function, *args))


async def run_shielded(function: Callable[[], None]) -> None:
    """Run `function` in a thread, and defer any cancellation until it has returned."""
    future = run_in_thread(function)
    was_cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            was_cancelled = True
    future.result()
    if was_cancelled:
        raise asyncio.CancelledError
