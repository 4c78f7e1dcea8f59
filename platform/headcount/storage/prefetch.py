"""An ordered, bounded parallel map that overlaps I/O latency with the consumer's work."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_pending: int = 8,
    *,
    max_bytes: float = math.inf,
    get_size: Callable[[Item], float] = lambda item: 0,
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, while threads compute the following results.

    Prefetching pauses at `max_pending` items, or when the sum of their `get_size` exceeds `max_bytes`.
    `Executor.map(buffersize=)` has no such byte limit.
    """
    pending: deque[tuple[Future[Result], float]] = deque()
    pool = ThreadPoolExecutor(max_pending)
    try:
        for item in items:
            pending.append((pool.submit(function, item), get_size(item)))
            while len(pending) > max_pending or sum(size for _, size in pending) > max_bytes:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
