"""The logger, and the hook that `aiolock.otel` fills."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from ._errors import LossReason, Name

log = logging.getLogger("aiolock")


class Observer(Protocol):
    def waiting(self, name: Name, label: str | None) -> AbstractContextManager[object]:
        """Surrounds an acquire, and sees its error if it fails."""

    def holding(
        self, name: Name, label: str | None, fence: int, *, block: bool
    ) -> Callable[[LossReason | None], None]:
        """A hold begins. The result is called when it ends, and again by each later exit."""

    def lost(self, label: str | None, reason: LossReason) -> None: ...


observer: Observer | None = None
