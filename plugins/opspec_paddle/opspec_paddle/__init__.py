"""The Paddle plugin. Importing this loads no Paddle."""

from opspec import Backend
from opspec.plugin import hookimpl


@hookimpl
def opspec_backends() -> list[Backend]:
    return []
