"""The flags of `opspec conform` that go with `--against`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opspec._dispatch import registry
from opspec_conformance._against.options import MAX_ELEMENTS, Options
from opspec_conformance._against.variations import Variation
from opspec_conformance._cli.terminal import Names
from opspec_conformance._runner.against_runner import AgainstRunner
from opspec_conformance._runner.problem_file import parse_settings


class AgainstFlags(NamedTuple):
    set: Names
    shrink: bool
    keep: Names
    range: Names
    overwrites: Names
    precision: str | None
    no_gradients: bool
    unrepeatable: bool
    max_elements: int | None

    def by_name(self) -> dict[str, Any]:
        return {f"--{name.replace('_', '-')}": value for name, value in self._asdict().items()}

    def options(
        self, dtypes: list[str], device: str | None, cases: list[str], level: str, seed: int
    ) -> Options:
        return Options(
            dtypes=dtypes,
            gradients=False if self.no_gradients else None,
            level=level,
            seed=Variation.parse(cases[0]).seed if cases else seed,  # It also draws the example.
            precision=self.precision or "strict",
            is_precision_given=self.precision is not None,
            keep=self.keep or (),
            ranges=dict(map(_parse_range, self.range or ())),
            overwrites=self.overwrites or (),
            repeatable=not self.unrepeatable,
            device=device,
            max_elements=self.max_elements or MAX_ELEMENTS,
            cases=cases,
        )

    def runner(
        self,
        kernels: Sequence[str],
        against: str,
        options: Options,
        framework: str | None,
        timeout: float,
        expect: Path | None,
        interpret: bool,
    ) -> AgainstRunner:
        if framework is not None:
            registry.check_framework(framework)
        repeated = self._replace(set=None, shrink=False).by_name()  # The runner knows the sizes.
        repeated |= {"--framework": framework, "--device": options.device, "--interpret": interpret}
        return AgainstRunner(
            kernels,
            against,
            options,
            constants=parse_settings(self.set or ()),
            shrinks=self.shrink,
            framework=framework,
            timeout=timeout,
            expect=expect,
            interpret=interpret,
            flags=[word for flag, value in repeated.items() for word in _words(flag, value)],
        )


def _words(flag: str, value: Any) -> Iterator[str]:
    if value is True:
        yield flag
    elif value:
        for item in value if isinstance(value, list) else [value]:
            yield from (flag, str(item))


def _parse_range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, bounds = text.partition("=")
    try:
        low, high = map(float, bounds.split(","))
    except ValueError:
        raise ValueError(f"--range {text}: expected INPUT=LOW,HIGH, as in x=0,inf.") from None
    return name, (low, high)
