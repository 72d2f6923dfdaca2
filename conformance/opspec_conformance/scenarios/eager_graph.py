"""A traced step must do what the eager one does, to fp8 scales and the loss scale too."""

from collections.abc import Iterator
from dataclasses import replace

from opspec_conformance.scenarios import _recipes
from opspec_conformance.scenarios._scenario import Check, Rig, Scenario, Variant


def checks(variant: Variant, rig: Rig) -> Iterator[Check]:
    training, script = _recipes.recipe(variant)
    graph = rig.run(replace(training, mode="graph"), script)
    eager = rig.run(replace(training, mode="eager"), script)
    yield from _recipes.alike(training, "the graph", graph, "the eager run", eager)


SCENARIO = Scenario(
    "eager-graph", "Training in a graph, against eager training.", _recipes.CHOICES, checks
)
