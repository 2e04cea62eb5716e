"""Asynchronous iteration over a blocking generator."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor

from fvedge.runtime.presentation.observation import Observation


async def iterate_in_thread(observations: Generator[Observation, None, None]) -> AsyncGenerator[Observation, None]:
    """Advance `observations` on a dedicated thread, one step for each request, so that none waits in a queue.

    On cancellation or `aclose`, the step in progress completes, and then the generator is closed.
    """
    loop = asyncio.get_running_loop()
    executor = ThreadPoolExecutor(1, "fvedge-watch")
    try:
        while observation := await loop.run_in_executor(executor, next, observations, None):
            yield observation
    finally:
        closed = loop.run_in_executor(executor, observations.close)
        executor.shutdown(wait=False)
        await asyncio.shield(closed)
