// Two products with a formula between them, whose scores never leave the cache.
// A task is a band of the queries of one head.
#pragma once

#include "formula.h"
#include "multiply.h"

namespace ifrt::packed {
namespace {

class Attention {
 public:
  static Plan PlanOf(const Work& work) {
    const Attention sizes(work);
    const Formula& formula = work.formula;
    return {formula.rows / LastAxis(formula) * sizes.bands_, sizes.scratch_floats_,
            Most(LastAxis(formula), 8) * (formula.rows / LastAxis(formula)) * formula.columns *
                (work.depth + work.value_columns + 4 * formula.step_count)};
  }

  static void Run(const Work& work, int64_t task, bool next_is_ours, Worker& worker) {
    const Attention attention(work);
    if (work.format == Format::kFloat16) attention.RunBand<Half>(task, next_is_ours, worker);
    else if (work.format == Format::kBfloat16) attention.RunBand<Brain>(task, next_is_ours, worker);
    else attention.RunBand<float>(task, next_is_ours, worker);
  }

 private:
  static constexpr int64_t kBand = 4 * kTileRows, kFewQueries = 4;

  explicit Attention(const Work& work)
      : work_(work),
        formula_(work.formula),
        queries_(LastAxis(formula_)),
        bands_(CeilDiv(queries_, kBand)),
        score_row_(RoundUp(formula_.columns, kPanel)),
        mixed_row_(RoundUp(work.value_columns, kPanel)),
        values_at_(score_row_ * work.depth),
        scores_at_(values_at_ + mixed_row_ * formula_.columns),
        mixed_at_(scores_at_ + kBand * score_row_),
        slots_at_(mixed_at_ + kBand * mixed_row_),
        scratch_floats_(slots_at_ + ScratchFloats(formula_, formula_.columns)) {}

  // `T` is the type of the keys and the values.
  template <class T>
  void RunBand(int64_t task, bool next_is_ours, Worker& worker) const {
    constexpr int64_t kInWord = sizeof(float) / sizeof(T);
    const int64_t head = task / bands_, first = task % bands_ * kBand, rank = formula_.rank;
    const int64_t row = head * queries_ + first, rows = Least(kBand, queries_ - first);
    const int64_t keys = formula_.columns, depth = work_.depth, width = work_.value_columns;
    const float* query = RowOf(formula_, work_.left, row);
    const T* key = RowOf<T>(formula_, work_.right, row);
    const T* value = RowOf<T>(formula_, work_.values, row);
    const int64_t query_row = work_.left.strides[rank - 1], out_row = work_.out.strides[rank - 1];
    const int64_t *by_key = work_.right.strides + rank, *by_value = work_.values.strides + rank;
    float *packed_keys = worker.scratch, *packed_values = worker.scratch + values_at_;
    float *scores = worker.scratch + scores_at_, *mixed = worker.scratch + mixed_at_;

    // For a few queries, as in decoding, packing would take longer than the products.
    const bool is_few = queries_ <= kFewQueries;
    const bool reads_keys = is_few && by_key[1] == 1 && depth % kLanes == 0;
    const bool reads_values =
        is_few && by_value[1] == 1 && width % kPanel == 0 && by_value[0] % kInWord == 0;
    if (!reads_keys && worker.keys != key)
      Pack(key, by_key[1], depth, by_key[0], keys, packed_keys);
    if (!reads_values && worker.values != value)
      Pack(value, by_value[0], keys, by_value[1], width, packed_values);
    worker.keys = key, worker.values = value;

    // The products take long enough for the memory to bring what is needed next.
    const int64_t next_head = (head + 1) * queries_;
    const bool fetches = next_is_ours && next_head < formula_.rows;
    const T* next_key = fetches ? RowOf<T>(formula_, work_.right, next_head) : key;
    if (reads_keys) {
      for (int64_t k = 0; k < keys; k += kLanes) {
        for (int64_t next = k; next < Least(k + kLanes, keys); ++next) {
          const int64_t ahead = next + Least(2 * kPanel, keys);
          if (ahead < keys) Fetch(key + ahead * by_key[0], depth);
          else Fetch(next_key + (ahead - keys) * by_key[0], depth);
          if (reads_values) Fetch(value + next * by_value[0], width);
        }
        for (int64_t r = 0; r < rows; ++r) {
          Store(scores + r * score_row_ + k,
                Dots(query + r * query_row, key + k * by_key[0], by_key[0], keys - k));
        }
      }
    } else {
      if (next_key != key && by_key[1] == 1 && by_value[1] == 1) {
        const T* next_value = RowOf<T>(formula_, work_.values, next_head);
        for (int64_t k = first * keys / queries_; k < (first + rows) * keys / queries_; ++k)
          Fetch(next_key + k * by_key[0], depth), Fetch(next_value + k * by_value[0], width);
      }
      Multiply({query, query_row, packed_keys, kPanel, depth * kPanel, scores, score_row_, rows,
                score_row_ / kPanel, depth});
    }
    Evaluate(formula_, {row, rows, 0, keys}, scores, score_row_, scores, score_row_,
             worker.scratch + slots_at_);
    if (reads_values) {
      Multiply<Unpacked<T>>({scores, score_row_, reinterpret_cast<const float*>(value),
                             by_value[0] / kInWord, kPanel / kInWord, mixed, mixed_row_, rows,
                             mixed_row_ / kPanel, keys});
    } else {
      Multiply({scores, score_row_, packed_values, kPanel, keys * kPanel, mixed, mixed_row_, rows,
                mixed_row_ / kPanel, keys});
    }
    float* out = RowOf(formula_, work_.out, row);
    for (int64_t r = 0; r < rows; ++r) Copy(mixed + r * mixed_row_, out + r * out_row, width);
  }

  // Cuts a matrix into panels of float32, one square of vectors at a time.
  template <class T>
  static void Pack(const T* from, int64_t row_stride, int64_t rows, int64_t column_stride,
                   int64_t columns, float* to) {
    for (int64_t column = 0; column < RoundUp(columns, kPanel); column += kLanes) {
      float* lines = to + column / kPanel * rows * kPanel + column % kPanel;
      for (int64_t row = 0; row < rows; row += kLanes) {
        const int64_t height = Least(kLanes, rows - row), width = Least(kLanes, columns - column);
        const int64_t corner = row * row_stride + column * column_stride;
        Floats square[kLanes];
        if (row_stride == 1 && height == kLanes && width == kLanes) {
#pragma GCC unroll 16
          for (int c = 0; c < kLanes; ++c) square[c] = Widen(from + corner + c * column_stride);
          Transpose(square);
        } else {
          for (int r = 0; r < height; ++r)
            square[r] = Gather(from, corner + r * row_stride, column_stride, width);
        }
        for (int r = 0; r < height; ++r) Store(lines + (row + r) * kPanel, square[r]);
      }
    }
  }

  // `count` elements, and then zeros.
  template <class T>
  static Floats Gather(const T* from, int64_t first, int64_t stride, int64_t count) {
    if (count == kLanes && stride == 1) return Widen(from + first);
    T elements[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) elements[i] = from[first + i * stride];
    return Widen(elements);
  }

  // With a vector's worth of keys. Those from `count` on repeat the last.
  template <class T>
  Floats Dots(const float* query, const T* key, int64_t stride, int64_t count) const {
    Floats sums[kLanes] = {};
    for (int64_t d = 0; d < work_.depth; d += kLanes) {
      const Floats part = Load(query + d);
      const T* own = key + d;
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; own += ++k < count ? stride : 0) sums[k] += part * Widen(own);
    }
    return AcrossEach([&](int k) { return sums[k]; }, [](Floats a, Floats b) { return a + b; });
  }

  template <class T>
  static void Fetch(const T* from, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
  }

  const Work& work_;
  const Formula& formula_;
  const int64_t queries_, bands_, score_row_, mixed_row_;
  const int64_t values_at_, scores_at_, mixed_at_, slots_at_, scratch_floats_;
};

}  // namespace
}  // namespace ifrt::packed
