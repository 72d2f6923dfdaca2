"""The same weights, data and recipe must train alike in every framework."""

from collections.abc import Iterator
from dataclasses import replace

from opspec_conformance.scenarios import _recipes
from opspec_conformance.scenarios._scenario import Check, Rig, Scenario, Variant


def checks(variant: Variant, rig: Rig) -> Iterator[Check]:
    training, script = _recipes.recipe(variant)
    training = replace(training, mode="eager")
    for name, theirs in rig.others(training, script).items():
        yield from _recipes.alike(training, "this run", rig.run(training, script), name, theirs)


SCENARIO = Scenario(
    "cross-framework",
    "Training in one framework, against each of the others.",
    _recipes.CHOICES,
    checks,
    across="frameworks",
)
