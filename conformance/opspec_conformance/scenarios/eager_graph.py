"""A traced step must match the eager one, fp8 scales and the loss scale included."""

from collections.abc import Iterable
from dataclasses import replace

from opspec_conformance.scenarios import _recipes
from opspec_conformance.scenarios._checks import Check
from opspec_conformance.scenarios._scenario import RunConfig, Scenario, Variant


async def checks(variant: Variant, config: RunConfig) -> Iterable[Check]:
    training, script = _recipes.recipe(variant)
    graph = await config.run(replace(training, mode="graph"), script)
    eager = await config.run(replace(training, mode="eager"), script)
    return _recipes.compare(training, "the graph", graph, "the eager run", eager)


SCENARIO = Scenario(
    "eager-graph", "Training in a graph, against eager training.", _recipes.CHOICES, checks
)
