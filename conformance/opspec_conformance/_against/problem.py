"""The cases of one reference in one dtype: which there are, and what each expects."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from opspec._adapters.recording import Unrecordable
from opspec_conformance._against import draws
from opspec_conformance._against.call import Call, is_float
from opspec_conformance._against.callee import Response
from opspec_conformance._against.options import Options
from opspec_conformance._against.reference import Reference, ReferenceFailed, Trial
from opspec_conformance._against.shapes import ShapeSearch, resized
from opspec_conformance._against.values import ValueSearch
from opspec_conformance._against.variations import LAYOUTS, Scope, Shapes, Variation
from opspec_conformance._cases.layouts import laid_out
from opspec_conformance._oracles.recording import Ensembles, roundings
from opspec_conformance._tolerances.formats import Values

_DRAWS = {"quick": 2, "standard": 6, "full": len(draws.DRAWS)}
_LAYOUTS = {"quick": 1, "standard": 3, "full": len(LAYOUTS)}
_RANDOM = 0.05  # Atomic sums differ by far less.


@dataclass(frozen=True)
class RecordedCase:
    variation: Variation
    call: Call
    control: Response
    """The reference's own."""
    ensembles: Ensembles
    is_constant: bool
    """Whether other inputs would give results that pass too."""

    @property
    def expected(self) -> dict[str, Values]:
        return self.control.differentiated | self.control.fresh


class Problem:
    """`shared` names the state that the kernel has too, and `wanted` the gradients to judge."""

    def __init__(
        self,
        reference: Reference,
        example: Call,
        dtype: str,
        options: Options,
        shared: Sequence[str],
        wanted: Sequence[str],
    ) -> None:
        self.reference, self.example, self.dtype = reference, example, dtype
        self._options = options
        self.untested: list[str] = []
        self._trial = reference.try_forward(example)
        if not (self._trial.results or self._trial.written):
            raise ReferenceFailed("returned no array, and wrote to none")
        if self._trial.has_other_parameters:
            self.untested.append(
                "parameters that the reference reaches in other ways than as its own. To vary "
                "them and judge their gradients, pass both as modules."
            )
        self._values = ValueSearch(example, options, self._takes, shared, reference.trainable())
        self._needs = self._differentiable(wanted)
        self._plain = lru_cache(maxsize=1)(self._record)  # Layouts share their values' recording.

    @property
    def ordinary(self) -> Variation:
        """The case whose values are also given other strides and shapes."""
        values = None if "values" in self._options.keep else "signed"
        return Variation(self.dtype, self._options.seed, values)

    def variations(self, scope: Scope) -> Iterator[Variation]:
        options, level = self._options, self._options.level
        example = Variation(self.dtype, options.seed)
        keeps_values = "values" in options.keep
        signed = self.ordinary
        if scope is Scope.OWN:
            yield example
            self.untested += [] if keeps_values else self._values.untested()
            kinds = [] if keeps_values else draws.DRAWS[: _DRAWS[level]]
            yield from (replace(example, values=kind) for kind in kinds)
            if self._needs and sum(map(is_float, self._trial.results.values())) > 1:
                yield replace(signed, cotangent="first")
        elif scope is Scope.STRIDES and "strides" not in options.keep:
            rank = max((x.ndim for x in self.example.inputs.values()), default=0)
            layouts = [*LAYOUTS[: _LAYOUTS[level]], *["channels_last"] * (level != "quick")]
            least = {"swapped": 3, "channels_last": 4}
            layouts = [name for name in dict.fromkeys(layouts) if rank >= least.get(name, 1)]
            yield from (replace(signed, layout=layout) for layout in layouts)
            if self._needs and level != "quick":
                yield replace(signed, cotangent="broadcast")
        elif scope is Scope.SHAPES and "shapes" not in options.keep:
            self.untested += self.shapes.untested()
            yield from (replace(signed, shapes=shapes) for shapes in self.shapes.shapes())
        elif scope is Scope.NON_FINITE and level == "full" and not keeps_values:
            yield from (replace(example, values=kind) for kind in draws.NON_FINITE)

    def case(self, variation: Variation) -> RecordedCase:
        """Raises `ReferenceFailed` if the reference does not take it."""
        plain = self._plain(replace(variation, layout=None))
        if (layout := variation.layout) is None:
            return plain
        call = plain.call.with_each(lambda x: laid_out(x, layout))
        kept = {name: x for name, x in plain.call.inputs.items() if not self._may_restride(name)}
        call = replace(call, inputs=call.inputs | kept)
        return replace(plain, variation=variation, call=call, control=self._control(call))

    def timed_call(self) -> Call:
        return replace(self.example, decoy=self._values.drawn(self.example, "signed", 0))

    def _may_restride(self, name: str) -> bool:
        return name not in self._options.keep and name not in self.example.on_host

    def _record(self, variation: Variation) -> RecordedCase:
        call = self._resized(variation.shapes)
        if variation.values:
            call = self._values.varied(call, variation.values, variation.seed)
        trial = self.reference.try_forward(call)
        is_ordinary = variation.scope is not Scope.NON_FINITE
        call = self._completed(call, trial, variation, self._needs if is_ordinary else ())
        control = self._control(call)
        outputs = control.differentiated | control.fresh
        if is_ordinary and variation.factors and not self._is_finite(outputs):
            raise ReferenceFailed("is not finite")
        dtypes = {name: y.dtype.name for name, y in outputs.items()}
        arithmetic = roundings(self._options.precision, self.dtype)
        ensembles = Ensembles(self.reference.record(call), arithmetic, dtypes)
        _refuse_if_random(control)  # The recording, which can name a line, has had its turn.
        is_constant = self._is_constant(variation, call, control, ensembles)
        return RecordedCase(variation, call, control, ensembles, is_constant)

    def _outputs(self, call: Call, trial: Trial) -> dict[str, Values]:
        return trial.results | {n: x for n, x in trial.written.items() if n in call.inputs}

    def _completed(
        self, call: Call, trial: Trial, variation: Variation, needs: Sequence[str]
    ) -> Call:
        """With what the reference returns and writes, the cotangents, and a decoy."""
        outputs = self._outputs(call, trial)
        used = [name for name, y in outputs.items() if is_float(y) and needs]
        cotangents = {}
        for name in used[:1] if variation.cotangent == "first" else used:
            rng = draws.generator(variation.seed, "cotangent", variation.values or "", name)
            cotangents[name] = draws.cotangent(outputs[name], rng)
            if variation.cotangent == "broadcast":
                cotangents[name] = laid_out(cotangents[name], "broadcast")
        return replace(
            call,
            results=tuple(trial.results),
            written=tuple(trial.written),
            needs=tuple(needs) if cotangents else (),
            cotangents=cotangents,
            decoy=self._values.drawn(call, "signed", variation.seed, "decoy"),
            interleaves=variation == self.ordinary,
        )

    def _control(self, call: Call) -> Response:
        control = self.reference.respond(call)
        if control.error or control.declined:
            raise ReferenceFailed(control.error.message if control.error else control.declined)
        return control

    def _takes(self, call: Call) -> bool:
        try:
            trial = self.reference.try_forward(call)
        except ReferenceFailed:
            return False
        return self._is_finite(trial.results | trial.written)

    def _is_finite(self, outputs: dict[str, Values]) -> bool:
        """Whether they are finite, as far as the example's results are."""
        return _all_finite(outputs) or not _all_finite(self._trial.results | self._trial.written)

    def _is_constant(
        self, variation: Variation, call: Call, control: Response, ensembles: Ensembles
    ) -> bool:
        def passes(outputs: dict[str, Values]) -> bool:
            return all(
                outputs[name].shape == ensemble.value.shape
                and ensemble.compare(name, outputs[name]).finding is None
                for name, ensemble in ensembles.stage(0).items()
                if name in call.results
            )

        if not (call.results and control.decoy and passes(control.decoy)):
            return False
        with suppress(ReferenceFailed):
            other = call.inputs | self._values.drawn(call, "large", variation.seed, "decoy")
            return passes(self.reference.try_forward(replace(call, inputs=other)).results)
        return False

    # Gradients

    def _differentiable(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """Those of the `wanted` gradients that the reference can give."""

        def failure(needs: Sequence[str]) -> ReferenceFailed | None:
            call = self._completed(self.example, self._trial, Variation(self.dtype), needs)
            try:
                self.reference.try_backward(call)
            except ReferenceFailed as error:
                return error
            return None

        if not (wanted and any(map(is_float, self._outputs(self.example, self._trial).values()))):
            return ()
        if (error := failure(wanted)) is None:
            return tuple(wanted)
        state = [name for name in wanted if name in self.example.state]
        groups = [*([name] for name in wanted if name not in state), *filter(None, [state])]
        needs = [name for group in groups if failure(group) is None for name in group]
        lost = ", ".join(name for name in wanted if name not in needs) if needs else "any array"
        self.untested.append(f"gradients of {lost}: asked for them, the reference {error}")
        return tuple(needs)

    # Shapes

    @cached_property
    def shapes(self) -> ShapeSearch:
        return ShapeSearch(self.example.inputs, self._options, self._work)

    def takes(self, variation: Variation) -> bool:
        """Whether a case from a file is one of this reference's, and not ruled out."""
        inputs, keep = self.example.inputs, self._options.keep
        asked = {
            "values": variation.values,
            "shapes": variation.shapes,
            "strides": variation.layout or variation.cotangent == "broadcast",
        }
        if any(asked.get(kind) for kind in keep):
            return False
        return all(n in inputs and len(shape) == inputs[n].ndim for n, shape in variation.shapes)

    def _resized(self, shapes: Shapes) -> Call:
        inputs = dict(self.example.inputs)
        for name, shape in shapes:
            if name not in inputs or len(shape) != inputs[name].ndim:
                have = ", ".join(f"{n} of rank {x.ndim}" for n, x in inputs.items())
                raise ValueError(f"A case gives {name} the shape {shape}. The inputs are {have}.")
            inputs[name] = resized(inputs[name], shape)
        return replace(self.example, inputs=inputs)

    def _work(self, shapes: Shapes) -> int | None:
        try:
            return self.reference.try_forward(self._resized(shapes)).work
        except (ReferenceFailed, Unrecordable):
            return None


def _all_finite(outputs: dict[str, Values]) -> bool:
    return all(np.isfinite(y).all() for y in outputs.values() if is_float(y))


@np.errstate(all="ignore")
def _refuse_if_random(control: Response) -> None:
    for name, again in control.refilled.items():
        first = control.fresh[name].astype(np.float64)
        if np.abs(again - first).sum() > _RANDOM * np.abs(first).sum():
            message = f"The reference's {name} changes from call to call, as if random."
            raise Unrecordable(f"{message} Pass what varies as an argument.", "random")
