"""Times one action in several checkouts by round-robin time slicing.

A shared host's speed changes by tens of percent within a second, which hides a difference of 5%
between consecutive runs. In short alternating slices, each checkout has all cores to itself, and
all see the same changes.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.harness.checkout import Checkout

_SLICE_SECONDS = 0.02


def measure_time_sliced(
    action: Callable[[Checkout], object], checkouts: Sequence[Checkout]
) -> dict[Checkout, float]:
    """Return the total seconds of the slices that `action` needs in each checkout."""
    seconds = dict.fromkeys(checkouts, 0.0)
    with ThreadPoolExecutor(len(checkouts)) as threads:
        futures = {}
        ready_queue = deque(checkouts)
        try:
            while ready_queue:
                checkout = ready_queue.popleft()
                start_time = time.perf_counter()
                checkout.resume()
                if checkout not in futures:
                    futures[checkout] = threads.submit(action, checkout)
                is_done = bool(wait([futures[checkout]], _SLICE_SECONDS).done)
                checkout.suspend()
                seconds[checkout] += time.perf_counter() - start_time
                if is_done:
                    futures[checkout].result()  # raises the action's exception
                else:
                    ready_queue.append(checkout)
        finally:
            for checkout in checkouts:
                checkout.resume()
    return seconds
