"""The same weights, data and recipe must train alike in every framework."""

from collections.abc import Iterable
from dataclasses import replace

from opspec_conformance.scenarios import _recipes
from opspec_conformance.scenarios._checks import Check
from opspec_conformance.scenarios._scenario import RunConfig, Scenario, Variant


async def checks(variant: Variant, config: RunConfig) -> Iterable[Check]:
    training, script = _recipes.recipe(variant)
    training = replace(training, mode="eager")
    ((name, theirs),) = (await config.others(training, script)).items()
    ours = await config.run(training, script)
    return _recipes.compare(training, "this run", ours, name, theirs)


SCENARIO = Scenario(
    "cross-framework",
    "Training in one framework, against each of the others.",
    _recipes.CHOICES,
    checks,
    across="frameworks",
)
