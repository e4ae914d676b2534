// Rows of a table of embeddings that is packed, as it is also the weight of the last product.
// A task is one row, which there is a column.
#pragma once

#include "formats.h"

namespace ifrt::packed {
namespace {

struct Lookup {
  // Each term is in another cache line.
  static Plan PlanOf(const Work& work) {
    return {work.formula.rows, 0, 64 * work.formula.rows * work.depth};
  }

  static void Run(const Work& work, int64_t task, bool, Worker&) {
    const int64_t column = Least(Most(work.indices[task], 0), work.formula.columns - 1);
    WithFormat<false>(work.format, [&](auto format) {
      Read<decltype(format)>(work, column, work.out.data + task * work.depth);
    });
  }

  template <class F>
  static void Read(const Work& work, int64_t column, float* to) {
    const int64_t lines = CeilDiv(work.depth, F::kDepth) * F::kLines;
    const int vector = column % kPanel / kLanes, lane = column % kLanes;
    for (int64_t term = 0; term < work.depth; ++term) {
      const int64_t first_line = column / kPanel * lines + term / F::kDepth * F::kLines;
      const float* unit = work.right.data + first_line * kPanel;
      const float* line = unit + term % F::kDepth / F::kSteps * kPanel;
      to[term] = F::Right(line, vector, term % F::kSteps)[lane];
      if (F::kIsScaled) to[term] = (to[term] - 128) * unit[(F::kLines - 1) * kPanel + column % kPanel];
    }
  }
};

}  // namespace
}  // namespace ifrt::packed
