"""The `opspec` command."""

from opspec_conformance._cli.commands import app

__all__ = ["app"]
