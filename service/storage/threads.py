"""Threads for calls to the store alone, so that a store which hangs never takes those that inference needs."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_THREADS = ThreadPoolExecutor(64, thread_name_prefix="store")


async def in_store_thread(
    call: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    bound = partial(call, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_THREADS, copy_context().run, bound)
