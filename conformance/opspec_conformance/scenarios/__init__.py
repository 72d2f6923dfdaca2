"""Scenarios: whole runs that must agree. Each is one file here, and imports no framework."""

import re
from collections.abc import Sequence

from opspec._base.suggestions import nearest
from opspec_conformance.scenarios import (
    attention_layer,
    compositional_layer,
    cross_framework,
    data_parallel,
    eager_graph,
    fused_adamw,
)
from opspec_conformance.scenarios._scenario import Scenario, Variant

SCENARIOS: dict[str, Scenario] = {
    module.SCENARIO.name: module.SCENARIO
    for module in (
        attention_layer,
        compositional_layer,
        fused_adamw,
        eager_graph,
        cross_framework,
        data_parallel,
    )
}


def is_variant(case_id: str) -> bool:
    """Whether an id belongs to a scenario. Scenarios' names have a hyphen, and operators' none."""
    return "-" in case_id.partition("/")[0]


def select(names: Sequence[str], case_ids: Sequence[str], level: str, seed: int) -> list[Variant]:
    """The variants of the scenarios in `names`, narrowed to `case_ids` if any are given."""
    for name in names:
        if name not in (*SCENARIOS, "all"):
            raise ValueError(nearest("scenario", name, [*SCENARIOS, "all"]))
    if others := [case_id for case_id in case_ids if not is_variant(case_id)]:
        raise ValueError(f"{others[0]} belongs to no scenario. Run it with a command of its own.")
    wanted = SCENARIOS if "all" in names or not names else dict.fromkeys(names)
    if case_ids:
        named = {variant.id: variant for variant in map(parse, case_ids)}
        return [variant for variant in named.values() if variant.scenario.name in wanted]
    variants = [variant for name in wanted for variant in SCENARIOS[name].variants(seed)]
    return [v for v in variants if level == "full" or v.scenario.runs_at(v.choice, level)]


def parse(case_id: str) -> Variant:
    plain, seed = case_id.strip(), 0
    if match := re.fullmatch(r"(.*)@(\d+)", plain):
        plain, seed = match[1], int(match[2])
    name = plain.partition("/")[0]
    if name not in SCENARIOS:
        raise ValueError(f"In the case {case_id}: {nearest('scenario', name, SCENARIOS)}")
    known = [variant.id for variant in SCENARIOS[name].variants(0)]
    if plain not in known:
        raise ValueError(nearest("variant", plain, known))
    return SCENARIOS[name].variants(seed)[known.index(plain)]
