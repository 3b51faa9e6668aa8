"""Stopping a task's block, the way `asyncio.timeout` does."""

import asyncio


class Guard:
    """Cancels `task` once; after `grace` seconds for its clean-up, on every turn of the loop.

    One cancellation is not enough, because libraries swallow them. An anyio scope would be too
    much: it cancels every await, so `finally: await rollback()` could never run.
    """

    __slots__ = ("_cancels", "_handle", "_task")

    def __init__(self, task: asyncio.Task[object], grace: float) -> None:
        self._task = task
        self._cancels = 0
        # In a callback the task is at an await inside the block, so no cancel is left pending.
        self._handle = task.get_loop().call_soon(self._cancel, grace)

    def _cancel(self, pause: float) -> None:
        if self._task.cancel("aiolock: the lease has ended"):
            self._cancels += 1
            self._handle = self._task.get_loop().call_later(pause, self._cancel, 0)

    def stop(self) -> bool:
        """Take back our cancellations. Returns whether there were any."""
        self._handle.cancel()
        for _ in range(self._cancels):
            self._task.uncancel()
        return self._cancels > 0
