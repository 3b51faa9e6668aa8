"""The `aiolock` command."""

from .arguments import main

__all__ = ["main"]
