"""Uses the job's share of the cores. No result may depend on that share, since it is not in the key."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar, cast

from qpipe.host.children import Child
from qpipe.host.cores import available

T = TypeVar("T")
_MOST_WAITING = 4

cores = available()
"""This many processes may work at once. The server sets it for each job."""


def pipelined(consume: Callable[[T], object], items: Iterable[T]) -> None:
    """Consumes the items in order, in a thread if there is a core for it. Torch releases the GIL meanwhile."""
    if cores == 1:
        for item in items:
            consume(item)
        return
    waiting = deque[Future[object]]()
    with ThreadPoolExecutor(1) as thread:
        for item in items:
            waiting.append(thread.submit(consume, item))
            if len(waiting) > _MOST_WAITING:
                waiting.popleft().result()
    for future in waiting:
        future.result()


@contextmanager
def aside(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Does some work in a fork: meanwhile if there is a core for it, or else once its result is asked for.

    Work whose result is not asked for is stopped. Work that fails is done again here, where its error can be explained.
    """

    def result() -> T:
        if cores == 1:
            child.send()
        with suppress(Exception):
            return cast(T, child.receive())
        return work()

    with Child(work) as child:
        if cores > 1:
            child.send()
        yield result
