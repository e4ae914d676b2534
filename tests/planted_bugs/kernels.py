"""Backends with one wrong kernel each. Most are right on small arrays, as real ones are."""

import attrs
import ml_dtypes
import numpy as np

from ifrt_reference import ReferenceBackend, matmul_kernels

BFLOAT16 = ml_dtypes.bfloat16
CAUGHT_BY = {}
"""Each broken backend, and the op whose cases have to show a wrong value on it."""


def plant(name, kernels, caught_by):
    CAUGHT_BY[type(name, (ReferenceBackend,), {"name": "planted", "kernels": kernels})] = caught_by


def in_matmul(caught_by="matmul"):
    """Plants a matrix product, which dot products and convolutions then use."""
    return lambda matmul: plant(matmul.__name__, matmul_kernels(matmul), caught_by)


def in_op(name, caught_by):
    """Plants `kernel(right, op, ...)`, where `right` is the sound kernel of the same op."""
    key = name if "." in name else f"stablehlo.{name}"
    right = ReferenceBackend.kernels[key]

    def decorate(kernel):
        plant(kernel.__name__, {key: lambda op, *args: kernel(right, op, *args)}, caught_by)

    return decorate


def whole(length, tile):
    """How much of `length` the whole tiles cover. A lone partial tile has a path of its own."""
    return length // tile * tile or length


def with_attrs(op, **changes):
    return attrs.evolve(op, attrs={**op.attrs, **changes})


def rounded(x, dtype):
    return x.astype(dtype).astype(x.dtype) if x.dtype == np.float32 else x


def is_sum(body):
    return body.binary_op == "stablehlo.add"


def padded_with_zeros(x, axis, lanes):
    missing = -x.shape[axis] % lanes if x.shape[axis] > lanes else 0
    return np.pad(x, [(0, missing * (dim == axis)) for dim in range(x.ndim)])


# Tails: the last tile is lost, counted twice, or read past its end.


@in_matmul()
def matmul_drops_its_last_partial_tile(lhs, rhs):
    k = whole(lhs.shape[-1], 256)
    return lhs[..., :k] @ rhs[:, :k]


@in_matmul()
def matmul_takes_a_full_last_tile_for_an_empty_one(lhs, rhs):
    k = lhs.shape[-1] - 512 * (lhs.shape[-1] > 512 and lhs.shape[-1] % 512 == 0)
    return lhs[..., :k] @ rhs[:, :k]


@in_matmul()
def matmul_adds_the_overlap_of_its_last_tile_twice(lhs, rhs):
    k = whole(lhs.shape[-1], 64)
    last = lhs[..., -64:] @ rhs[:, -64:] if k < lhs.shape[-1] else 0
    return lhs[..., :k] @ rhs[:, :k] + last


@in_matmul()
def matmul_leaves_its_last_rows_unwritten(lhs, rhs):
    result = lhs @ rhs
    result[:, whole(lhs.shape[1], 128) :] = 0
    return result


@in_matmul()
def matmul_leaves_the_corner_tile_unwritten(lhs, rhs):
    result = lhs @ rhs
    result[:, whole(lhs.shape[1], 64) :, whole(rhs.shape[2], 64) :] = 0
    return result


@in_matmul("conv2d")
def convolution_stops_at_2048_products(lhs, rhs):
    return lhs[..., :2048] @ rhs[:, :2048]


@in_op("tanh", "tanh")
def tanh_skips_the_lanes_after_its_last_vector(right, op, x):
    result = np.array(right(op, x), order="C")
    done = whole(x.size, 64)
    result.reshape(-1)[done:] = x.reshape(-1)[done:]
    return result


@in_op("add", "add")
def add_has_a_wrong_mask_for_all_lanes_but_one(right, op, x, y):
    result = np.array(right(op, x, y), order="C")
    if x.size > 512 and x.size % 512 == 511:
        result.reshape(-1)[-1] = 0
    return result


@in_op("reduce", "sum")
def sum_drops_its_last_partial_block(right, op, body, *xs):
    if not is_sum(body) or not op.attrs["dimensions"]:
        return right(op, body, *xs)
    axis = op.attrs["dimensions"][-1]
    return right(op, body, xs[0].take(np.arange(whole(xs[0].shape[axis], 4096)), axis), xs[1])


@in_op("reduce", "reduce_max")
def max_pads_its_last_vector_with_zeros(right, op, body, x, initial):
    for axis in op.attrs["dimensions"]:
        x = padded_with_zeros(x, axis, 32)
    return right(op, body, x, initial)


@in_op("reduce_window", "cumsum")
def running_sum_loses_its_carry_between_blocks(right, op, body, x, initial):
    axis = int(np.argmax(op.attrs["window_dimensions"]))
    blocks = np.split(x, range(1024, x.shape[axis], 1024), axis)
    return np.concatenate([np.cumsum(block, axis, op.dtype) for block in blocks], axis)


@in_op("transpose", "transpose")
def transpose_copies_only_whole_tiles(right, op, x):
    result = np.array(right(op, x))
    if x.ndim == 2:
        result[whole(len(result), 32) :] = 0
    return result


@in_op("sort", "sort")
def sort_does_not_merge_its_blocks(right, op, less, x):
    axis = op.attrs.get("dimension", -1)
    blocks = np.split(x, range(1024, x.shape[axis], 1024), axis)
    return np.concatenate([right(op, less, block)[0] for block in blocks], axis)


@in_op("chlo.top_k", "top_k")
def top_k_looks_only_at_whole_blocks(right, op, x):
    return right(op, x[..., : whole(x.shape[-1], 2048)])


# Strides and layouts.


@in_matmul("einsum")
def matmul_takes_a_transposed_operand_for_a_plain_one(lhs, rhs):
    is_large_view = rhs.size > 1024 and not rhs.flags.c_contiguous
    return lhs @ (rhs.ravel("K").reshape(rhs.shape) if is_large_view else rhs)


@in_matmul()
def matmul_has_a_batch_index_of_16_bits(lhs, rhs):
    return lhs @ rhs[np.arange(len(rhs)) % 2**16]


@in_op("slice", "slice")
def slice_takes_long_rows_to_be_aligned(right, op, x):
    if x.ndim == 2 and x.shape[1] > 64:
        x = padded_with_zeros(x, 1, 16).reshape(-1)[: x.size].reshape(x.shape)
    return right(op, x)


@in_op("slice", "slice")
def slice_ignores_its_stride_on_the_fast_path(right, op, x):
    if x.size < 4096:
        return right(op, x)
    starts = op.attrs["start_indices"]
    return x[tuple(slice(start, start + n) for start, n in zip(starts, op.shape, strict=True))]


@in_op("convolution", "conv2d")
def convolution_ignores_dilation(right, op, x, filters):
    result = right(with_attrs(op, rhs_dilation=None), x, filters)
    return result[tuple(map(slice, op.shape))]


@in_op("convolution", "models.conv_net")
def convolution_with_channels_last_swaps_height_and_width(right, op, x, filters):
    is_channels_last = op.attrs["input_feature_dimension"] == 3
    return right(op, x, filters.swapaxes(0, 1) if is_channels_last else filters)


@in_op("transpose", "transpose")
def transpose_knows_only_five_axes(right, op, x):
    return right(op, x) if x.ndim <= 5 else x.reshape(op.shape)


@in_op("concatenate", "concatenate")
def concatenate_has_a_table_of_eight_parts(right, op, *parts):
    return right(op, *parts[:8], *map(np.zeros_like, parts[8:]))


@in_op("broadcast_in_dim", "broadcast_to")
def broadcast_repeats_its_first_tile(right, op, x):
    return right(op, np.resize(x.reshape(-1)[:256], x.shape) if x.size > 256 else x)


# Narrow arithmetic.


@in_matmul()
def matmul_rounds_large_factors_to_bfloat16(lhs, rhs):
    if min(*lhs.shape[1:], rhs.shape[2]) < 32:
        return lhs @ rhs
    return rounded(lhs, BFLOAT16) @ rounded(rhs, BFLOAT16)


@in_matmul()
def matmul_rounds_large_factors_to_ten_bits(lhs, rhs):
    if min(*lhs.shape[1:], rhs.shape[2]) < 32:
        return lhs @ rhs
    return rounded(lhs, np.float16) @ rounded(rhs, np.float16)


@in_matmul()
def matmul_keeps_partial_sums_in_bfloat16(lhs, rhs):
    total = lhs[..., :512] @ rhs[:, :512]
    for k in range(512, lhs.shape[-1], 512):
        total = rounded(total, BFLOAT16) + lhs[..., k : k + 512] @ rhs[:, k : k + 512]
    return total


@in_op("dot_general", "matmul/bfloat16")
def bfloat16_products_are_added_in_bfloat16(right, op, x, y):
    if x.ndim != 2 or y.ndim != 2 or not x.size:
        return right(op, x, y)
    total = np.zeros(op.shape, op.dtype)
    for column, row in zip(x.T, y, strict=True):
        total += np.outer(column, row)
    return total


@in_op("dot_general", "matmul_widening")
def int8_products_are_added_in_16_bits(right, op, x, y):
    result = right(op, x, y)
    return result.astype(np.int16) if x.dtype == np.int8 else result


@in_matmul()
def int32_products_go_through_float32(lhs, rhs):
    return lhs.astype(np.float32) @ rhs.astype(np.float32) if lhs.dtype == np.int32 else lhs @ rhs


@in_op("reduce", "sum")
def long_sums_keep_their_blocks_in_float16(right, op, body, x, initial):
    if x.dtype != np.float32 or op.attrs["dimensions"] != (1,) or x.shape[1] <= 1024:
        return right(op, body, x, initial)
    return np.add.reduceat(x, range(0, x.shape[1], 1024), 1).astype(np.float16).sum(1, np.float32)


@in_op("convert", "convert_to_bfloat16")
def conversion_to_bfloat16_cuts_bits_off(right, op, x):
    if (x.dtype, op.dtype) == (np.float32, BFLOAT16):
        return np.asarray(x.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return right(op, x)


@in_op("divide", "divide_truncate")
def integer_division_goes_through_float64(right, op, x, y):
    return np.trunc(x / y)


@in_op("sine", "sin")
def sine_takes_out_whole_turns_in_float32(right, op, x):
    return right(op, np.fmod(x, np.float32(2 * np.pi)) if x.dtype == np.float32 else x)


# Overflow, of values and of indices.


@in_op("tanh", "tanh")
def tanh_overflows_in_its_exponential(right, op, x):
    if x.dtype != np.float32:
        return right(op, x)
    return np.where(np.isinf(x), np.sign(x), np.expm1(2 * x) / (np.exp(2 * x) + 1))


@in_op("exponential", "exp")
def exp_clamps_its_argument_for_float16(right, op, x):
    return right(op, np.where(np.isfinite(x), np.minimum(x, 11), x) if x.dtype.kind == "f" else x)


@in_op("multiply", "multiply")
def int64_products_lack_a_cross_term(right, op, x, y):
    return x * y - ((x >> 32) * (y & 0xFFFFFFFF) << 32) if x.dtype == np.int64 else right(op, x, y)


@in_op("gather", "take")
def gather_has_indices_of_16_bits(right, op, x, at):
    return right(op, x, at.astype(np.uint16))


@in_op("scatter", "scatter_set")
def scatter_has_signed_indices_of_16_bits(right, op, body, x, at, updates):
    return right(op, body, x, at.astype(np.int16), updates)


@in_op("dynamic_update_slice", "dynamic_update_slice")
def an_update_has_an_offset_of_16_bits(right, op, x, update, *starts):
    return right(op, x, update, *(start.astype(np.uint16) for start in starts))


@in_op("iota", "argmax")
def argmax_counts_in_16_bits(right, op):
    return right(op).astype(np.uint16)


@in_op("iota", "iota")
def iota_counts_in_float16(right, op):
    return np.minimum(right(op), 60_000).astype(np.float16) if op.dtype == np.float32 else right(op)


@in_op("negate", "neg")
def a_grid_has_at_most_65535_blocks(right, op, x):
    result = np.array(right(op, x), order="C")
    result.reshape(-1)[65_535:] = 0
    return result


@in_op("while", "fori_loop")
def a_loop_ends_after_255_trips(right, op, condition, body, *state):
    for _ in range(255):
        if not condition(*state)[0]:
            break
        state = body(*state)
    return list(state)


# Races and stale memory inside a kernel.


@in_op("scatter", "scatter_add")
def scatter_loses_updates_that_collide_across_blocks(right, op, body, x, at, updates):
    if len(at) <= 256 or updates.ndim != 1:
        return right(op, body, x, at, updates)
    result = x
    for start in range(0, len(at), 256):  # Each block reads the array as it was at the start.
        (own,) = right(op, body, x, at[start : start + 256], updates[start : start + 256])
        result = np.where(own != x, own, result)
    return result


@in_op("sort", "argsort")
def a_long_sort_is_not_stable(right, op, less, *xs):
    axis = op.attrs.get("dimension", -1)
    return right(op, less, *(np.flip(x, axis) if x.shape[axis] > 16 else x for x in xs))


@in_op("pad", "pad")
def pad_leaves_the_edges_of_a_large_array_as_they_were(right, op, x, value):
    return right(op, x, value if x.size < 4096 else np.ones_like(value))


@in_op("constant", "constant")
def a_constant_is_cut_at_64_kibibytes(right, op):
    result = np.array(right(op), order="C")
    result.reshape(-1).view(np.uint8)[2**16 :] = 0
    return result


# Special values and shapes.


@in_op("reduce", "reduce_max")
def max_loses_nan_on_the_vector_path(right, op, body, x, initial):
    return right(op, body, np.nan_to_num(x, nan=-np.inf) if x.size > 256 else x, initial)


@in_op("maximum", "max")
def maximum_ignores_nan(right, op, x, y):
    return np.fmax(x, y)


@in_op("divide", "divide_truncate")
def division_rounds_down(right, op, x, y):
    return x // y


@in_op("tanh", "tanh")
def tanh_in_float64_is_computed_in_float32(right, op, x):
    return np.tanh(x.astype(np.float32)) if x.dtype == np.float64 else right(op, x)
