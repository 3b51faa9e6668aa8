"""One timer and one task for every renewal, poll and deadline of a session."""

import asyncio
import heapq
import math
from time import monotonic
from typing import Protocol

from ._link import Host

_SLOTS_PER_SECOND = 500
_SLICE = 128  # alarms between two turns of the event loop


class Alarmed(Protocol):
    slot: int  # where its alarm is, or 0

    def tick(self, now: float) -> None:
        """Do what is due, which may be nothing, and set the next alarm."""


class Watchdog:
    """A timing wheel. Its task runs only while alarms are due, so none is left at shutdown."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._slots: dict[int, dict[Alarmed, None]] = {}
        self._order: list[int] = []  # a heap of the slots
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf  # the slot that the timer is for; 0 if none is needed
        self._stopped = False

    def wake(self, item: Alarmed, at: float) -> None:
        """Tick `item` no later than just after `at`. An earlier alarm stands."""
        slot = int(at * _SLOTS_PER_SECOND) + 1
        if item.slot:
            if item.slot <= slot:
                return
            del self._slots[item.slot][item]
        item.slot = slot
        if slot in self._slots:
            self._slots[slot][item] = None
        else:
            self._slots[slot] = {item: None}
            heapq.heappush(self._order, slot)
            if slot < self._next:
                self._set_timer(slot)

    def forget(self, item: Alarmed) -> None:
        if item.slot:
            del self._slots[item.slot][item]
            item.slot = 0

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._stopped = True
        self._next = 0

    def _set_timer(self, slot: int) -> None:
        if self._timer:
            self._timer.cancel()
        self._next = slot
        self._timer = self._host.loop.call_later(slot / _SLOTS_PER_SECOND - monotonic(), self._ring)

    def _ring(self) -> None:
        self._next = 0
        # A done callback, because a task can be cancelled before its first line.
        self._host.spawn(self._run()).add_done_callback(self._rest)

    async def _run(self) -> None:
        ticked = 0
        while self._order and self._order[0] <= monotonic() * _SLOTS_PER_SECOND:
            slot = self._order[0]
            for item in list(self._slots[slot]):
                if item.slot == slot:
                    self.forget(item)
                    item.tick(monotonic())
                    ticked += 1
                    if ticked % _SLICE == 0:
                        await asyncio.sleep(0)
            self._drop_empty_slots()

    def _drop_empty_slots(self) -> None:
        while self._order and not self._slots[self._order[0]]:
            del self._slots[heapq.heappop(self._order)]

    def _rest(self, _: object) -> None:
        if self._stopped:
            return
        self._next = math.inf
        self._drop_empty_slots()
        if self._order:
            self._set_timer(self._order[0])
