"""One kernel, judged on every case of one reference."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from opspec import Framework
from opspec._adapters.recording import Unrecordable
from opspec._base.trees import Array
from opspec_conformance._against import example
from opspec_conformance._against.call import is_float
from opspec_conformance._against.callee import Callee, Responder
from opspec_conformance._against.diagnosis import diagnosed
from opspec_conformance._against.draws import is_mask
from opspec_conformance._against.matching import Matching
from opspec_conformance._against.options import Options
from opspec_conformance._against.problem import Problem
from opspec_conformance._against.reference import Reference, ReferenceFailed
from opspec_conformance._against.terrain import VariationTerrain
from opspec_conformance._against.variations import Scope, Variation
from opspec_conformance._against.verdict import Verdict
from opspec_conformance._declaration import Declaration
from opspec_conformance._diagnosis.causes import Cause, harm
from opspec_conformance._report import text
from opspec_conformance._results import VALUE_RULES, Result, Rule
from opspec_conformance._search.driving import drive
from opspec_conformance._search.found import FoundFile
from opspec_conformance._search.remarks import summary, with_remarks
from opspec_conformance._search.search import Search

_REMEDIES = {
    Scope.OWN: "If such values cannot occur, give `ranges`, or list the input in `keep`.",
    Scope.STRIDES: 'If it need not take them, list "strides" in `keep`.',
    Scope.SHAPES: 'If it need not take them, list "shapes", or an axis like "x:1", in `keep`.',
    Scope.NON_FINITE: "If it need not take that, give `ranges`.",
}
_MOST_LISTED = 4
_NEED_A_CONTRACT = ("fixed", "sizes", "backward", "result_dtypes", "leaves_open")


class Example:
    """A reference with the user's arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        framework: Framework,
        options: Options,
    ) -> None:
        arrays, slots, named_slots = example.arrays_and_slots(function, args, kwargs, framework)
        state = framework.state(function)
        _check_size({**arrays, **state}, framework, options.max_elements)
        devices = {name: framework.describe(x).device for name, x in {**state, **arrays}.items()}
        device = next((device for device in devices.values() if device != "cpu"), "cpu")
        on_host = frozenset(name for name in arrays if devices[name] != device)
        if options.device and options.device.partition(":")[0] in framework.devices():
            device = options.device
        callee = Callee(function, framework, device, is_strict=True)
        self.reference = Reference(callee, options.max_elements)
        self.call = replace(
            example.example_call(callee, arrays, slots, named_slots), on_host=on_host
        )
        options.check_names(self.call)
        floats = [name for name, x in self.call.inputs.items() if is_float(x)]
        marked = [name for name in floats if framework.recorder().requires_gradient(arrays[name])]
        self.differentiated = marked or [n for n in floats if not is_mask(n, self.call.inputs[n])]


def _check_size(arrays: Mapping[str, Array], framework: Framework, limit: int) -> None:
    total = sum(framework.describe(array).size for array in arrays.values())
    if total > limit:
        message = f"The example has {total:,} elements, and the limit is {limit:,}."
        raise Unrecordable(message, "large")


class Run:
    """`op` and `backend` are what the results call the reference and the kernel's source."""

    def __init__(
        self, given: Example, kernel: Responder, options: Options, op: str, backend: str
    ) -> None:
        declaration = kernel.interface.declaration
        options = options.under(declaration)
        options.check_names(given.call)
        self._example, self._kernel, self._options = given, kernel, options
        self._op, self._backend, self._interface = op, backend, kernel.interface
        trainable = given.reference.trainable()
        self._matching = Matching(given.reference, kernel, given.call)
        self.names = self._matching.names
        self._wanted = [*given.differentiated, *(name for name in trainable if name in self.names)]
        self.results: list[Result] = []
        self.untested: list[str] = []
        self.notes: list[str] = list(self._matching.notes())
        if declaration != Declaration():
            used = {
                name: getattr(options, name) for name in ("gradients", "precision", "overwrites")
            }
            self.notes.append(
                text.declared(kernel.interface.name, str(replace(declaration, **used)))
            )
        if unread := [name for name in _NEED_A_CONTRACT if getattr(declaration, name)]:
            self.notes.append(f"Without a contract, its {' and '.join(unread)} had no effect.")
        self._failures: dict[tuple[Scope, Rule], list[Variation]] = defaultdict(list)
        self._causes: dict[tuple[Scope, Rule], Cause] = {}
        self._searched: Search[Variation] | None = None
        self._control_ratios: dict[str, tuple[float, str]] = {}
        if not (options.gradients and kernel.interface.has_autograd):
            why = f": {kernel.interface.framework} has no autograd" if options.gradients else ""
            self.untested += [f"gradients{why}."] if self._wanted else []
            self._wanted = []
        elif trainable and not self.names:
            self.untested.append("the parameters' gradients: the kernel is not a module.")

    def judge_all(self) -> None:
        options, named = self._options, list(map(Variation.parse, self._options.cases))
        own, problems = example.storage_dtype(self._example.call), {}
        found = FoundFile(options.found, "found") if options.found else None
        kept = list(map(Variation.parse, found.against if found else ()))
        for dtype in dict.fromkeys([v.dtype for v in named] or options.dtypes or [own]):
            try:
                problem = self.problem(dtype)
            except ReferenceFailed as error:
                if dtype == own:
                    raise ValueError(
                        f"On the example's arguments, the reference {error}"
                    ) from error
                self._add_unjudged(Variation(dtype, options.seed), f"the reference {error}")
                continue
            problems[dtype] = problem
            replayed = [v for v in kept if v.dtype == dtype and problem.takes(v)]
            usual = (v for v in self._variations(problem) if v not in replayed)
            for variation in [v for v in named if v.dtype == dtype] or chain(replayed, usual):
                self._judge(problem, variation, is_required=bool(named) or not variation.factors)
                if self._is_lost():
                    self.untested.append(
                        f"the cases after {variation.id}, which the kernel did not survive."
                    )
                    break
            self.untested += [what for what in problem.untested if what not in self.untested]
        if options.search and problems and not self._is_lost():
            self._search(problems, found)
        self.notes += self._about_the_control()

    def _search(self, problems: Mapping[str, Problem], found: FoundFile | None) -> None:
        def run(variation: Variation) -> Result:
            try:
                return self._judged(problems[variation.dtype], variation)[0]
            except (ReferenceFailed, Unrecordable):
                return self._result(variation, status="unjudged")

        failures = [(Variation.parse(r.case), r) for r in self.results if r.is_failure]
        failures = [pair for pair in failures if pair[0].scope is not Scope.NON_FINITE]
        terrain = VariationTerrain(problems, self._options)
        self._searched = search = Search(terrain, f"{self._options.seed}", failures)
        drive(search.steps(), run, self._options.search)
        for variation in (shrunk.point for shrunk in search.found):
            if all(result.case != variation.id for result in self.results):
                self._judge(problems[variation.dtype], variation, is_required=False, is_shrunk=True)
        self.notes.append(summary([search], self._options.search))
        if found:
            found.add([search])

    def problem(self, dtype: str) -> Problem:
        call, reference = example.in_dtype(self._example.call, dtype), self._example.reference
        return Problem(reference, call, dtype, self._options, list(self.names), self._wanted)

    def _variations(self, problem: Problem) -> Iterator[Variation]:
        for variation in problem.variations(Scope.OWN):
            yield variation
            if self.results[-1].status == "declined":  # Only the example can be.
                self.untested.append(f"{problem.dtype}, which it declined: {self.results[-1].note}")
                return
        statuses = {r.case: r.status for r in self.results if r.dtype == problem.dtype}
        if "passed" not in statuses.values() or statuses.get(problem.ordinary.id) == "failed":
            why = "it must first pass on the example's"
            self.untested.append(f"other shapes and strides in {problem.dtype}: {why}.")
            return
        for scope in (Scope.STRIDES, Scope.SHAPES, Scope.NON_FINITE):
            yield from problem.variations(scope)

    def _is_lost(self) -> bool:
        """A crash or a hang costs too much to repeat on every case."""
        lost = [result.status in ("crashed", "timeout") for result in self.results[-2:]]
        return lost == [True, True]

    def _judged(self, problem: Problem, variation: Variation) -> tuple[Result, Verdict]:
        case = problem.case(variation)
        response = self._kernel.respond(case.call, self.names)
        verdict = Verdict(case, response, self._options, bool(self._failures))
        result = self._result(
            variation,
            status=verdict.status,
            findings=tuple(verdict.findings),
            note=verdict.note,
            share=verdict.error_ratio,
            gradients=bool(response.differentiated),
            printed=response.printed if verdict.findings else "",
            resolutions=verdict.resolutions,
        )
        return result, verdict

    def _judge(
        self, problem: Problem, variation: Variation, is_required: bool, is_shrunk: bool = False
    ) -> None:
        try:
            result, verdict = self._judged(problem, variation)
            control_ratios = verdict.control_ratios()
        except ReferenceFailed as error:
            if is_required:
                self._add_unjudged(variation, f"the reference {error}")
            elif variation.scope is Scope.OWN:
                self.untested.append(f"{variation.id}: the reference {error}.")
            return
        except Unrecordable as error:
            if is_required and error.kind != "undecided":
                raise
            self._add_unjudged(variation, str(error))
            return
        self.results.append(result)
        for name, ratio in control_ratios.items():
            self._control_ratios[name] = max(
                self._control_ratios.get(name, (0, "")), (ratio, result.case)
            )
        if result.is_failure:
            self._add_failure(variation, result, verdict, is_shrunk)

    def _result(self, variation: Variation, **outcome: Any) -> Result:
        return Result(
            backend=self._backend,
            kernel=self._interface.name,
            op=self._op,
            case=variation.id,
            dtype=variation.dtype,
            device=self._interface.device,
            **outcome,
        )

    def _add_unjudged(self, variation: Variation, why: str) -> None:
        self.results.append(self._result(variation, status="unjudged", note=why.rstrip(".")))

    def _add_failure(
        self, variation: Variation, result: Result, verdict: Verdict, is_shrunk: bool
    ) -> None:
        """The first of each kind is diagnosed at once, so that no recording need be kept."""
        rule = result.findings[0].rule
        kind = variation.scope, Rule.ELEMENT if rule in VALUE_RULES else rule
        self._failures[kind].append(variation)
        if is_shrunk or kind not in self._causes:
            self._causes[kind] = diagnosed(
                Cause(result, (), None), verdict, self._options.precision
            )

    def causes(self) -> list[Cause]:
        causes = []
        for kind, cause in self._causes.items():
            (scope, _), variations = kind, self._failures[kind]
            is_example = not variations[0].factors
            remarks = (*cause.remarks, *([] if is_example else [_REMEDIES[scope]]))
            remarks += self._matching.doubts() if is_example and cause.heat else ()
            cases = tuple(variation.id for variation in variations)
            shared = _description(scope, variations)
            cause = replace(cause, cases=cases, shared=shared, remarks=remarks)
            causes.append(replace(cause, on_ordinary_input=scope is Scope.OWN))
        return sorted(with_remarks(causes, self._searched) if self._searched else causes, key=harm)

    def _about_the_control(self) -> Iterator[str]:
        if misses := sorted(self._control_ratios.items(), key=lambda miss: -miss[1][0]):
            ratio, case = misses[0][1]
            names = ", ".join(name for name, _ in misses[:_MOST_LISTED])
            yield (
                f"The reference {self._op} fails its own tolerance for {names}, by up to "
                f"{ratio:.3g} times ({case}). There the kernel may err twice as much as it does."
            )


def _description(scope: Scope, variations: Sequence[Variation]) -> str:
    def label(variation: Variation) -> str:
        own = (
            variation if scope in (Scope.OWN, Scope.NON_FINITE) else replace(variation, values=None)
        )
        return ",".join(own.factors) or "the example's values"

    labels = list(dict.fromkeys(map(label, variations)))
    more = f"; and {len(labels) - _MOST_LISTED} more" if len(labels) > _MOST_LISTED else ""
    return f"on {scope.value}, with {'; '.join(labels[:_MOST_LISTED])}{more}"
