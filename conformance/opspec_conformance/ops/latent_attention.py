from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops import paged_attention
from opspec.ops.latent_attention import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option, size
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _input_kinds, _paging

FACTORS = {
    **_paging.SIZES,
    "heads": size(4, 1, 2, 16, alone=(3, 128), longest=0),
    "latent": size(32, 8, 40, alone=(1, 5, 128, 512), longest=0),
    "rotary": size(8, 2, 16, alone=(0, 5, 64), longest=0),
    **_paging.OPTIONS,
    "scale": option(0.25, 0.1, alone=(0.0, -0.2, 1), crossed=()),
}
DEEPSEEK: Choice = {"heads": 16, "latent": 512, "rotary": 64, "page_size": 64, "scale": 0.1}


def build(c: Choice, draw: Draw) -> Arguments:
    sequences = _paging.Sequences(c, draw)
    q_latent, q_rotary = (
        draw.normal((sequences.tokens, c["heads"], c[name]), mean=0.1)
        for name in ("latent", "rotary")
    )
    latents, rotated = sequences.pool(c["latent"], mean=0.3), sequences.pool(c["rotary"])
    return {
        "q_latent": draw.stored(_paging.shaped(c["values"], draw, q_latent, latents, 0.25)),
        "q_rotary": draw.stored(q_rotary),
        "latent_pages": sequences.stored(latents),
        "rotary_pages": sequences.stored(rotated),
        "scale": c["scale"],
        **sequences.arguments(),
    }


def one_pool(
    xp: Any,
    q_latent: Values,
    q_rotary: Values,
    latent_pages: Values,
    rotary_pages: Values,
    **a: Any,
) -> Any:
    """A kernel of `paged_attention`, on a pool whose first columns are the values too."""
    q = np.concat([q_latent, q_rotary], axis=-1)
    pool = np.concat([latent_pages, rotary_pages], axis=-1)[:, :, None]
    options = paged_attention.CONTRACT.defaults | a
    return _paging.split_keys(xp, q, pool, pool[..., : q_latent.shape[2]], **options)


def scale_from_widths(a: Arguments) -> Arguments:
    return a | {"scale": (a["q_latent"].shape[2] + a["q_rotary"].shape[2]) ** -0.5}


def rotary_first(a: Arguments) -> Arguments:
    """The two pools joined in the other order, and cut as usual."""
    joined = np.concat([a["rotary_pages"], a["latent_pages"]], axis=-1)
    latents, rotated = np.split(joined, [a["q_latent"].shape[2]], axis=-1)
    return a | {"latent_pages": latents, "rotary_pages": rotated}


CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("one-pool", forward=one_pool)]
INPUT_KINDS = _input_kinds.OF_SCORES
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: _paging.cost(c, 1, 2 * c["latent"] + c["rotary"]),
    valid=lambda c: _paging.valid(c) and c["latent"] > 0,
    edges=[*_paging.EDGES, {"rotary": 0}],
    large=[*_paging.LARGE, DEEPSEEK | {"batch": 2, "keys": 200, "return_lse": True}],
    full=[
        DEEPSEEK | {"batch": 2, "keys": 4100, "heads": 128},
        DEEPSEEK | {"keys": 300, "query_starts": "ragged", "length": 70, "cache": "e4m3"},
    ],
    shrinkable=("batch", "heads"),
    open_axes=dict.fromkeys(["q_latent", "q_rotary"], slice(1)) | _paging.OPEN_AXES,
    narrowing='fixed={"query_starts": None} or sizes={"latent": [512], "rotary": [64]}',
    faults=[
        *_paging.shared_faults(CONTRACT),
        Fault(
            "scale-from-widths",
            "The scale is 1 / sqrt(latent + rotary). Use `scale`, which comes from a head's "
            "width before folding.",
            arguments=scale_from_widths,
        ),
        Fault(
            "rotary-term-wrong:missing",
            "The scores lack the term dot(q_rotary, r).",
            arguments=lambda a: a | {"q_rotary": np.zeros_like(a["q_rotary"])},
        ),
        Fault(
            "rotary-term-wrong:unscaled",
            "`scale` multiplies only the latent term of the scores. It multiplies their sum.",
            arguments=lambda a: a | {"q_rotary": a["q_rotary"].astype("f") / (a["scale"] or 1)},
        ),
        Fault(
            "pool-rotary-first",
            "In one joined pool, the rotated key is put before the latent. The latent is first.",
            arguments=rotary_first,
        ),
    ],
)
