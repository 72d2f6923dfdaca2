"""Every architecture of the installed transformers, built tiny, on opspec and against stock.

    python benchmarks/architectures.py [--jobs N] [MODEL_TYPE ...]

Each is patched, loaded with opspec's attention, and verified with and without padding, on each
medium that it takes. A match says which it had to go without. Exits with 1 unless each matches,
is refused or is not built.
"""

import argparse
import copy
import multiprocessing
import resource
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from pebble import ProcessPool
from transformers import AutoModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from opspec_torch.transformers import patch, register, verify

sys.path.append(str(Path(__file__).parent))  # The tests load this file by its path.
from tiny_models.configs import candidates
from tiny_models.inputs import Search

_MOST_PARAMETERS = 4 * 10**7
_MOST_BYTES = 3 << 30
_CPU_SECONDS = 120  # Of CPU time, so that a busy machine loses no model.
_SECONDS = 10 * _CPU_SECONDS
_DRAWS = 4
_TASKS_A_WORKER = 100  # A fresh worker drops the models' modules that the last one imported.


def build(config: Any, attention: str, seed: int = 0) -> Any:
    torch.manual_seed(seed)
    model = AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention).eval()
    with torch.no_grad():  # Initial weights are so small, or zero, that mistakes would hardly show.
        for parameter in filter(torch.is_floating_point, model.parameters()):
            inputs = parameter[0].numel() if parameter.ndim > 1 and len(parameter) else 1
            parameter += torch.randn_like(parameter) * max(inputs, 100) ** -0.5
    return model


def tiny(model_type: str) -> tuple[Any, Search]:
    """The first config whose stock model takes all its media, or else the one that takes most."""
    best: tuple[Any, Search] | None = None
    errors: list[Exception] = []
    for config in candidates(model_type):
        try:
            with torch.device("meta"):
                if AutoModel.from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
                    raise MemoryError("it stays large")
            search = Search(build(config, "eager"))
        except Exception as error:
            errors.append(error.with_traceback(None))
            continue
        errors += search.failures.values()
        if search.found and not search.failures:
            return config, search
        if search.found and (best is None or len(search.failures) < len(best[1].failures)):
            best = config, search
    if best is None:
        raise ValueError(" | ".join(dict.fromkeys(repr(error)[:140] for error in errors)))
    return best


def outcome(model_type: str) -> tuple[str, str]:
    """One of "matches", "refused", "not built", "inconclusive", "raised" and "wrong", and why."""
    register()
    try:
        config, search = tiny(model_type)
    except Exception as error:
        return "not built", str(error)
    try:
        model = build(config, "opspec")
    except (KeyError, ValueError, NotImplementedError) as error:  # transformers' own refusals.
        return "refused" if "opspec" in str(error) else "raised", repr(error)
    patch(model)
    notes = [f"without {name}: {error!r}" for name, error in search.failures.items()]
    for call in search.calls():
        status, reason = judge(model, call)
        for seed in range(1, _DRAWS):  # A fault outlasts a change of weights. A near tie does not.
            if status == "inconclusive":
                notes.append(f"draw {seed} was inconclusive")
                patch(model := build(config, "opspec", seed))
                status, reason = judge(model, call)
        if status in ("wrong", "raised") and (stock := judge(search.model, call))[0] != "matches":
            return "not built", f"the stock model fails against itself: {stock[1]}"
        if status != "matches":
            return status, reason
    return "matches", "; ".join(notes)


def limited_outcome(model_type: str) -> tuple[str, str]:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # Its signal ends the worker.
    return outcome(model_type)


def judge(model: Any, call: dict[str, Any]) -> tuple[str, str]:
    try:
        verdict = verify(model, call)
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) and "opspec" in str(error)
        return "refused" if is_refusal else "raised", repr(error)
    if verdict:
        return "matches", ""
    status = "inconclusive" if verdict.is_inconclusive else "wrong"
    return status, f"with {', '.join(call)}: {verdict}"


def start_worker() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", default=list(MODEL_MAPPING_NAMES))
    parser.add_argument("--jobs", type=int, default=1)
    arguments, counts = parser.parse_args(), Counter[str]()
    spawn: Any = multiprocessing.get_context("spawn")
    with ProcessPool(
        arguments.jobs, _TASKS_A_WORKER, initializer=start_worker, context=spawn
    ) as pool:
        futures = {
            model_type: pool.schedule(limited_outcome, [model_type], timeout=_SECONDS)
            for model_type in arguments.model_types
        }
        for model_type, future in futures.items():
            lost = future.exception()
            status, reason = ("lost", repr(lost)) if lost else future.result()
            counts[status] += 1
            print(f"{status:<12} {model_type:<32} {' '.join(reason.split())[:300]}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    sys.exit(bool(counts.keys() - {"matches", "refused", "not built"}))


if __name__ == "__main__":
    main()
