from opspec._contracts import Array, Call, Contract, Namespace, check
from opspec.ops import _paging
from opspec.ops.attention import validate_scoring


def paged_attention(
    xp: Namespace,
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    key_lengths: Array,
    *,
    query_starts: Array | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    k_scale: float | Array = 1.0,
    v_scale: float | Array = 1.0,
    return_lse: bool = False,
) -> Array:
    """Attention of packed queries on keys and values that lie in the pages of a cache.

        page = page_table[b, j // page_size]                    for j < key_lengths[b]
        k[j] = k_scale * k_pages[page, j % page_size]           and v[j] likewise
        output = attention(the queries of sequence b, k, v)

    `q` is (tokens, heads, depth), `k_pages` is (pages, page_size, kv_heads, depth) and `v_pages`
    is (pages, page_size, kv_heads, value_depth). `page_table` is (batch, most_pages) and
    `key_lengths` is (batch,). `output` is (tokens, heads, value_depth), and `lse` is
    (tokens, heads), in float32 beside 16-bit data.

    Sequence b owns the rows of `q` from `query_starts[b]` up to `query_starts[b + 1]`, so
    `query_starts` goes from 0 to `tokens`. By default each sequence owns one row. Its n queries
    are its last: query i has the position p = key_lengths[b] - n + i, with or without `causal`.
    With `causal` it sees key j only if j <= p, and with `window=(left, right)` only if
    p - left <= j <= p + right. `scale`, `softcap`, `sinks`, `lse`, the grouping of heads and a
    query that sees no key are as in `attention`.

    Each pool has the dtype of `q`, float32, float8_e4m3fn or float8_e5m2. `k_scale` and `v_scale`
    are positive numbers or 0-d float32 arrays.

    Pages may be in any order, and sequences may share them. A slot or an entry of the table that
    lies past its sequence's length may hold anything, NaN included, and changes nothing.

    There are no gradients. A kernel may round the scaled keys and values to the dtype of `q`, and
    what `attention` allows. It may split the keys and merge the parts, in float32.

    An eager call on a CPU raises for a page, a length or a start that is out of range. Elsewhere
    the results are then left open, but a kernel must not read outside an array.

    Left open: a NaN or infinity in a key or value of the sequence that `causal` or `window`
    hides; a score of +inf, or one that overflows float32; a depth of 0.
    """
    sequences = page_table, key_lengths, query_starts
    paging = _paging.Paging(xp, q, k_pages.shape[1], *sequences, causal, window)
    k, v = paging.read(k_pages, k_scale), paging.read(v_pages, v_scale)
    return paging.attend(k, v, return_lse, scale=scale, softcap=softcap, sinks=sinks)


def validate(call: Call) -> None:
    tokens, heads, depth = check.floating(call, "q", "tokens, heads, depth").shape
    pages, page_size, kv_heads, _ = _paging.validate_pool(call, "k_pages", "kv_heads, depth")
    value_depth = _paging.validate_pool(call, "v_pages", "kv_heads, value_depth")[3]
    slots = pages, page_size, kv_heads
    check.shape(call, "k_pages", (*slots, depth), "with the depth of q")
    check.shape(call, "v_pages", (*slots, value_depth), "with the first three axes of k_pages")
    if kv_heads == 0 or heads % kv_heads != 0:
        check.refuse(
            call,
            f"the heads of k_pages must divide the {heads} heads of q, got {kv_heads}. "
            "A pool's axes are (pages, page_size, kv_heads, depth).",
        )
    _paging.validate_sequences(call, tokens)
    validate_scoring(call, heads)
    check.scale(call, "k_scale")
    check.scale(call, "v_scale")


CONTRACT = Contract(
    paged_attention,
    validate=validate,
    results=lambda call: _paging.results(call, "q", call["v_pages"].shape[3]),
    value_rules=_paging.value_rules("q", "k_pages") | check.positive_scales("k_scale", "v_scale"),
    autocast=("q",),
    pools=("k_pages", "v_pages"),
)
