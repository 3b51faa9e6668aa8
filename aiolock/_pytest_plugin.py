"""Loaded into every pytest run where aiolock is installed, so it imports no extra until asked."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .testing import FakeStore


@pytest.fixture
def lock_store() -> "FakeStore":
    """A fresh `aiolock.testing.FakeStore`."""
    from .testing import FakeStore

    return FakeStore()
