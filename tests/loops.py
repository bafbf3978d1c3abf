"""For tests that are coroutines."""

import asyncio
from functools import wraps


def in_a_loop(test):
    @wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run
