"""Judging a kernel's response to one case."""

from collections.abc import Iterator
from dataclasses import replace

from opspec_conformance._against.call import COTANGENT, first_few
from opspec_conformance._against.callee import Response
from opspec_conformance._against.draws import STRAINS, is_constant
from opspec_conformance._against.options import Options
from opspec_conformance._against.problem import RecordedCase
from opspec_conformance._against.variations import Scope
from opspec_conformance._diagnosis.location import location
from opspec_conformance._judge.memory import same_bits
from opspec_conformance._oracles.recording import RecordedOracle
from opspec_conformance._results import LOST, Finding, Rule, Status
from opspec_conformance._tolerances.ensemble import COARSEST
from opspec_conformance._tolerances.formats import Values

_MOST_NAMED = 4
_GRADIENT_REMEDY = "Give it a backward pass, mark the inputs that need one, or turn gradients off"


class Verdict:
    """With `is_hasty`, for a kernel that has failed already, a gross error is not confirmed."""

    def __init__(
        self, case: RecordedCase, response: Response, options: Options, is_hasty: bool
    ) -> None:
        self.case, self.response, self._is_hasty = case, response, is_hasty
        self._options = options
        strain = STRAINS.get(case.variation.values or "", 1.0)
        self.oracle = RecordedOracle(case.ensembles, case.expected, strain, is_hasty)
        self.error_ratio: float | None = None
        self.resolutions: dict[str, float] = {}
        self.wrong: dict[str, Values] = {}
        """The outputs whose values failed."""
        self.findings = [*self._judge_writes(), *self._judge_calls()]

    @property
    def status(self) -> Status:
        if self.findings:
            return next((LOST[f.rule] for f in self.findings if f.rule in LOST), "failed")
        if not (self.response.fresh or self.response.stopped):
            return "declined"
        return "unjudged" if self._why_unjudged() else "passed"

    @property
    def note(self) -> str | None:
        declined, status = self.response.declined, self.status
        if status == "unjudged":
            return self._why_unjudged()
        return f"gradients declined: {declined}" if declined and status == "passed" else declined

    def control_ratios(self) -> dict[str, float]:
        """The outputs on which the reference itself misses its tolerance, and by how much."""
        if self._is_hasty:
            return {}
        ratios = {name: self.oracle.control_ratio(name) for name in self.resolutions}
        return {name: ratio for name, ratio in ratios.items() if ratio}

    def _why_unjudged(self) -> str | None:
        if self.response.stopped:
            return self.response.stopped
        if self.case.is_constant:
            return "the reference gives the same results for other inputs"
        ensembles = self.case.ensembles.stage(0)
        coarse = [name for name, size in self.resolutions.items() if size > COARSEST]
        # An output that cancels has been held to zero, which is all that there is to check.
        unseen = [name for name in coarse if not ensembles[name].cancels]
        if len(coarse) == len(self.resolutions) and not unseen:
            return "every output is zero but for rounding"
        if not unseen:
            return None
        names = first_few(unseen, _MOST_NAMED)
        return f"rounding alone could move {names} by over {COARSEST:.0%}"

    def _judge_writes(self) -> Iterator[Finding]:
        for name in self.response.changed:
            is_cotangent = name.startswith(COTANGENT)
            if (label := "cotangent" if is_cotangent else name) not in self._options.overwrites:
                remedy = f"If it may, list {label} in `overwrites`"
                yield Finding(Rule.INPUT_CHANGED, f"the kernel changed {name}. {remedy}")
        yield from self.response.findings

    def _judge_calls(self) -> Iterator[Finding]:
        """A later call is judged only if the earlier ones were right."""
        response = self.response
        findings = list(self._judge_outputs(response.fresh))
        findings[:0] = self._judge_refill()
        first, later = response.fresh, response.differentiated
        if not (findings or self._options.repeatable):
            findings += self._judge_again(response.refilled, first, "on a second call, ")
        findings = findings or list(self._judge_again(later, first, ""))
        between = "if another call comes between its two passes, "
        findings = findings or list(self._judge_again(response.interleaved, later, between))
        yield from findings
        if response.error and (not findings or response.error.rule in LOST):
            is_replay = bool(self._options.cases)
            yield response.error if is_replay else replace(response.error, traceback="")
        elif response.declined and not findings:
            yield from self._judge_decline(response.declined)

    def _judge_again(
        self, outputs: dict[str, Values], judged: dict[str, Values], when: str
    ) -> Iterator[Finding]:
        new = {n: y for n, y in outputs.items() if not (n in judged and same_bits(y, judged[n]))}
        return (replace(found, message=when + found.message) for found in self._judge_outputs(new))

    def _judge_decline(self, reason: str) -> Iterator[Finding]:
        """It may decline shapes, strides or a dtype, but not values, nor just the backward pass."""
        variation = self.case.variation
        if variation.scope is Scope.OWN and self.response.fresh:
            yield Finding(Rule.NO_GRADIENT, f"it declines gradients. {_GRADIENT_REMEDY}: {reason}")
        elif variation.scope is Scope.OWN and variation.values:
            yield Finding(Rule.RAISED, f"it declines these values: {reason}")

    def _judge_refill(self) -> Iterator[Finding]:
        ours = self.response
        if not (ours.refilled and ours.fresh and self.case.control.refilled):
            return
        for name in self.case.call.results:
            differs = not same_bits(ours.refilled[name], ours.fresh[name])
            # A wrong constant is no cache. It was more likely never written.
            is_suspect = differs or (name in self.wrong and not is_constant(ours.fresh[name]))
            if is_suspect and _is_unmoved(ours, name) and not _is_unmoved(self.case.control, name):
                message = "it stays the same when the inputs' buffers get new values, as if cached"
                yield Finding(Rule.STALE, message, name)
            elif differs and self._must_repeat(name):
                remedy = "If its last bits may vary, say repeatable=False or --unrepeatable"
                message = f"a second call gives other values. {remedy}"
                yield Finding(Rule.UNREPEATABLE, message, name)

    def _must_repeat(self, name: str) -> bool:
        control = self.case.control
        return self._options.repeatable and same_bits(control.refilled[name], control.fresh[name])

    def _judge_outputs(self, outputs: dict[str, Values]) -> Iterator[Finding]:
        for name, got in outputs.items():
            expected = self.case.expected[name]
            if got.shape != expected.shape:
                message = f"its shape is {got.shape}, expected {expected.shape}"
                yield Finding(Rule.SHAPE, message, name)
            elif got.dtype != expected.dtype:
                message = f"its dtype is {got.dtype}, expected {expected.dtype}"
                yield Finding(Rule.DTYPE, message, name)
            else:
                yield from self._judge_values(name, got)

    def _judge_values(self, name: str, got: Values) -> Iterator[Finding]:
        ratio, finding, resolution, *_ = self.oracle.compare(name, got)
        assert resolution is not None
        self.error_ratio = max(self.error_ratio or 0.0, ratio)
        self.resolutions[name] = max(self.resolutions.get(name, 0.0), resolution)
        if finding is None:
            return
        if name in self.response.unreached:
            yield Finding(Rule.NO_GRADIENT, f"autograd finds none. {_GRADIENT_REMEDY}", name)
            return
        self.wrong[name] = got
        place = location(self.oracle.error_ratios(name, got) > 1) if ratio > 1 else None
        yield replace(finding, message=f"{finding.message}, all in {place}") if place else finding


def _is_unmoved(response: Response, name: str) -> bool:
    return same_bits(response.refilled[name], response.decoy[name])
