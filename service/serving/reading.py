"""Tokenizes and decodes off the event loop, but for a short query.

Brief requests have threads of their own, and long ones take turns.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import engine
from engine.tasks.base import Reading
from service.errors import DeadlineExceeded

# Together no more than a tokenizer's process serves at once, so no brief request waits there either.
_BRIEF = ThreadPoolExecutor(4, thread_name_prefix="read")
_LONG = ThreadPoolExecutor(min(max(engine.default_threads() // 4, 1), 4), thread_name_prefix="read-long")


async def read_items(
    reading: Reading,
    deadline: float | None,
    most: int,
    on_step: Callable[[Sequence[engine.Item]], None] | None = None,
) -> list[engine.Item]:
    """Each step is queued only after the one before, so a request that is given up costs at most one more.

    `on_step` gets the items so far, after each step of a reading that is not brief.
    """
    loop, steps = asyncio.get_running_loop(), reading.steps
    items: list[engine.Item] = []
    if reading.is_instant:
        items += (item for step in steps for item in step)
        # The queries that came with this one are read before any is queued. The tokenizer lets go of Python's
        # lock, so each would otherwise be snatched for a run of its own, and a busy loop would pay for them all.
        await asyncio.sleep(0)
        return items
    try:
        async with asyncio.timeout_at(deadline):
            if reading.is_brief:
                return await loop.run_in_executor(_BRIEF, lambda: [item for step in steps for item in step])
            while (step := await loop.run_in_executor(_LONG, next, steps, None)) is not None:
                items += step
                if len(items) > most:
                    raise engine.TooLarge(
                        f"the texts make more than {most:,} windows (a multiple of the server's --max-texts). "
                        'Send fewer, or for reranking set "max_tokens_per_doc".'
                    )
                if on_step:
                    on_step(items)
                if len(items) == reading.count:
                    break
    except TimeoutError:
        raise DeadlineExceeded(
            "the request's deadline passed while its inputs were read. Send less at once, or allow more time."
        ) from None
    return items
