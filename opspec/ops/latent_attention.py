from opspec._contracts import Array, Call, Contract, Namespace, check
from opspec.ops import _paging


def latent_attention(
    xp: Namespace,
    q_latent: Array,
    q_rotary: Array,
    latent_pages: Array,
    rotary_pages: Array,
    page_table: Array,
    key_lengths: Array,
    *,
    scale: float,
    query_starts: Array | None = None,
    causal: bool = True,
    return_lse: bool = False,
) -> Array:
    """Multi-head latent attention (MLA): paged attention whose heads share one cached latent.

        s[h, j] = scale * (dot(q_latent[h], c[j]) + dot(q_rotary[h], r[j]))
        output[h] = sum over j of softmax(s[h])[j] * c[j]

    `q_latent` is (tokens, heads, latent) and `q_rotary` is (tokens, heads, rotary). The latents c
    lie in `latent_pages`, (pages, page_size, latent), and the rotated keys r in `rotary_pages`,
    (pages, page_size, rotary). `output` has the shape of `q_latent`.

    The caller folds the keys' up-projection into `q_latent`, and applies the values' to `output`.
    So `scale` has no default: it comes from a head's width before folding, not from these widths.

    This is `paged_attention` with one key head, the key concat(c, r) and the value c. All else
    is as there: the other arguments, the pools' dtypes, `lse`, unused slots, indices out of range,
    what a kernel may round and what is left open. There are no gradients.
    """
    q = xp.concat([q_latent, q_rotary], axis=-1)
    sequences = page_table, key_lengths, query_starts
    paging = _paging.Paging(xp, q, latent_pages.shape[1], *sequences, causal)
    latents = paging.read(latent_pages)
    k = xp.concat([latents, paging.read(rotary_pages)], axis=-1)
    return paging.attend(k, latents, return_lse, scale=scale)


def validate(call: Call) -> None:
    tokens, heads, latent = check.floating(call, "q_latent", "tokens, heads, latent").shape
    rotary = check.like_data(call, "q_rotary", "tokens, heads, rotary").shape[2]
    check.shape(call, "q_rotary", (tokens, heads, rotary), "with the first two axes of q_latent")
    slots = _paging.validate_pool(call, "latent_pages", "latent")[:2]
    _paging.validate_pool(call, "rotary_pages", "rotary")
    check.shape(call, "latent_pages", (*slots, latent), "with the width of q_latent")
    because = "with the slots of latent_pages and the width of q_rotary"
    check.shape(call, "rotary_pages", (*slots, rotary), because)
    _paging.validate_sequences(call, tokens)
    check.number(call, "scale")


CONTRACT = Contract(
    latent_attention,
    validate=validate,
    results=lambda call: _paging.results(call, "q_latent", call["q_latent"].shape[2]),
    value_rules=_paging.value_rules("q_latent", "latent_pages"),
    autocast=("q_latent", "q_rotary"),
    pools=("latent_pages", "rotary_pages"),
)
