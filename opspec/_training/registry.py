"""Attention layers by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from opspec._base.suggestions import nearest
from opspec._training.compositional import CompositionalPlan
from opspec._training.multi_head import MultiHeadPlan
from opspec._training.options import check_keys

_F = TypeVar("_F", bound=Callable[..., Any])
_PLANS: dict[str, Any] = {"multi_head": MultiHeadPlan, "compositional": CompositionalPlan}
_REST = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class LayerRegistry:
    """One framework's attention layers."""

    def __init__(self) -> None:
        self._makers: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[_F], _F]:
        """A decorator that lets `build_attention` make a layer class, or call a function."""
        if not isinstance(name, str):
            raise TypeError(
                f'The name must be a string, got {name!r}. Write @register_attention("name").'
            )

        def decorate(maker: _F) -> _F:
            if name in self._makers:
                raise ValueError(
                    f"The attention {name!r} is already {self._makers[name]!r}. Rename yours."
                )
            self._makers[name] = maker
            return maker

        return decorate

    def build(self, config: Mapping[str, Any]) -> Any:
        """The layer called `config["name"]`, with the other keys as options. `None` is left out."""
        if not isinstance(config, Mapping) or "name" not in config:
            raise ValueError(
                f'config must be a dict with a "name", got {config!r}. '
                f"The names are: {', '.join(sorted(self._makers))}."
            )
        name = config["name"]
        if not isinstance(name, str) or name not in self._makers:
            raise ValueError(nearest("attention", name, self._makers))
        options = {key: value for key, value in config.items() if key != "name"}
        maker = self._makers[name]
        parameters = inspect.signature(maker).parameters
        required = [
            n for n, p in parameters.items() if p.default is p.empty and p.kind not in _REST
        ]
        missing = [key for key in required if options.get(key) is None]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            check_keys(name, options, parameters)
        elif plan := _PLANS.get(name):
            # A framework's layer may take further keys, which it checks itself if they reach it.
            unseen = {key: value for key, value in options.items() if missing or value is None}
            check_keys(name, unseen, {*parameters, *(field.name for field in fields(plan))})
        if missing:
            raise TypeError(f"{name}: config lacks {missing[0]!r}. It has: {', '.join(options)}.")
        return maker(**{key: value for key, value in options.items() if value is not None})
