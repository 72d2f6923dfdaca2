"""The behaviour that the plugin relies on in each private interface of Numba and NumPy."""

import ctypes
import operator

import numba
import numpy as np
import pytest
from llvmlite import binding, ir
from numba import types

from opspec_cpu import private_api
from opspec_cpu.simd.compiler import INT64, Value, builder, call, lower, primitive


class Pair(Value):
    llvm_type = ir.LiteralStructType([INT64] * 2)


@primitive
def sums_below(count: int) -> Pair:
    """Of all the numbers below `count`, and of the even ones."""
    b = builder()
    every, even = private_api.alloca(b, INT64, zfill=True), private_api.alloca_value(b, INT64(0))
    with private_api.for_range(b, count) as loop:
        b.store(b.add(b.load(every), loop.index), every)
    with private_api.for_range_slice(b, INT64(0), count, INT64(2)) as (index, _):
        b.store(b.add(b.load(even), index), even)
    return Pair.of(b.load(every), b.load(even))


@primitive
def smaller_of(pair: Pair) -> int:
    return call("llvm.smin.i64", INT64, *pair.fields())


def test_loops_structs_and_intrinsics_are_emitted():
    assert numba.njit(lambda count: smaller_of(sums_below(count)))(5) == 0 + 2 + 4


def test_an_operator_is_typed_for_a_new_type():
    pair = numba.njit(lambda: sums_below(5), **private_api.NO_WRAPPERS)
    pair.compile(())
    signature = types.int64(pair.nopython_signatures[0].return_type)
    private_api.type_operator(
        operator.neg, lambda got: signature if got == signature.args else None
    )
    lower(operator.neg, signature, lambda value: builder().neg(value.fields()[0]))
    assert numba.njit(lambda: -pair())() == -10


def test_an_attribute_template_resolves_any_name():
    class Fields(private_api.AttributeTemplate):
        def generic_resolve(self, numba_type, name):
            return types.int64

    assert Fields(None).resolve(None, "anything") == types.int64


def test_without_the_runtime_nothing_can_be_allocated():
    assert numba.njit(lambda: [1, 2, 3])() == [1, 2, 3]
    with pytest.raises(Exception, match="NRT"):
        numba.njit(**private_api.NO_RUNTIME)(lambda: [1, 2, 3])()


def test_the_hosts_features_are_llvms():
    assert set(private_api.host_cpu_features().split(",")) >= {
        f"-{name}" for name, has in binding.get_host_cpu_features().items() if not has
    }


def test_each_key_has_its_own_cache_which_can_be_cleared(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cached_source.py").write_text("def one():\n    return 1\n")
    from cached_source import one

    def hits(key):
        private_api.set_cache_key(one, key)
        return sum(numba.njit("int64()", cache=True)(one).stats.cache_hits.values())

    assert [hits(key) for key in "aabb"] == [0, 1, 0, 1]
    private_api.clear_cache(one)
    assert [hits(key) for key in "ab"] == [1, 0]


def test_an_arrays_fields_lie_where_the_launcher_reads_them():
    x = np.zeros((3, 5, 2), np.float16)[:, ::-2]
    data, rank, shape, strides, dtype = (id(x) + field for field in private_api.ARRAY_FIELDS)

    def words(address, count=1):
        return tuple((ctypes.c_int64 * count).from_address(address))

    assert (*words(data), *words(dtype)) == (x.ctypes.data, id(x.dtype))
    assert ctypes.c_int.from_address(rank).value == 3
    assert (words(*words(shape), 3), words(*words(strides), 3)) == (x.shape, x.strides)


def test_data_address_is_numpys():
    x = np.zeros((3, 5), np.float16)
    for array in (x, x[::-1, 2:], x[1, 1, ...], np.broadcast_to(x[2], (4, 5)), np.ma.array(x[1:])):
        assert private_api.data_address(array) == array.ctypes.data
    with pytest.raises(TypeError, match="got float16"):
        private_api.data_address(x[0, 0])
