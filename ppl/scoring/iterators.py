"""Ways to feed an iterator's items to others: one step ahead on a thread, or to several readers."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import islice
from threading import Event
from typing import TypeVar

from ppl.errors import PplError
from ppl.tokenizing import pieces

Item = TypeVar("Item")
Step = TypeVar("Step")


def prefetch(
    steps_of: Callable[[Item], Iterator[Step]], items: Iterator[Item]
) -> Iterator[tuple[Item, Iterator[Step]]]:
    """Yield each item with its steps, and prepare the next step on a thread while the caller works.

    The items themselves are drawn on the caller's thread, since a user's iterable may need that.
    """
    pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="ppl-tokenize")
    abandoned = Event()
    context = copy_context()
    context.run(pieces.abandoned.set, abandoned)

    def start(steps: Iterator[Step]) -> "Future[Step | None]":
        return pool.submit(context.run, lambda: next(steps, None))

    def follow(steps: Iterator[Step], coming: "Future[Step | None]") -> Iterator[Step]:
        while (step := coming.result()) is not None:
            coming = start(steps)
            yield step

    ahead: list[tuple[Item, Iterator[Step]]] = []
    try:
        while True:
            try:
                item = next(items)
            except (StopIteration, PplError) as end:
                # What was read before a bad row is still scored, and saved.
                yield from ahead
                if isinstance(end, PplError):
                    raise
                return
            steps = steps_of(item)
            ready, ahead = ahead, [(item, follow(steps, start(steps)))]
            yield from ready
    finally:
        # Python waits for this thread before it exits, and a huge document takes it minutes.
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def fan_out(items: Iterator[Item], count: int) -> list[Iterator[Item]]:
    """Give each item to several readers. `itertools.tee` would keep dozens of these large items for too long."""
    queues: list[deque[Item]] = [deque() for _ in range(count)]

    def read(own: deque[Item]) -> Iterator[Item]:
        while True:
            for item in () if own else islice(items, 1):
                for queue in queues:
                    queue.append(item)
            if not own:
                return
            yield own.popleft()

    return [read(queue) for queue in queues]
