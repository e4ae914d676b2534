// Multiplies a block of rows with a few panels, in tiles that stay in the registers.
//
// Each sum runs along the depth in order, so a row's result does not depend on its neighbours.
#pragma once

#include "formats.h"

namespace ifrt::packed {
namespace {

constexpr int kTileRows = 6, kPanelVectors = kPanel / kLanes;

// Columns of some matrices, of which each pass fetches the rows with the numbers of its own.
// The first is to be written.
struct Soon {
  struct {
    const float* data;
    int64_t row, column, columns;
  } of[3] = {};

  void Fetch(int64_t r) const {
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      // As a number, since the row may lie past the matrix's end.
      const auto& [data, row, column, columns] = of[i];
      const uintptr_t first = reinterpret_cast<uintptr_t>(data) + 4 * (r * row + column);
      for (int64_t c = 0; c < columns; c += kPanel) {
        const void* line = reinterpret_cast<const void*>(first + 4 * c);
        i == 0 ? __builtin_prefetch(line, 1, 2) : __builtin_prefetch(line, 0, 2);
      }
    }
  }
};

// out[rows][panels * kPanel] = left[rows][units] * right, added to `out` if `accumulate`.
struct Block {
  const float* left;
  int64_t left_row;
  const float* right;
  int64_t right_row, right_panel;
  float* out;
  int64_t out_row;
  int64_t rows, panels, units;
  bool accumulate = false;
  // How far ahead of `right` the next block's panels begin. They are fetched meanwhile.
  int64_t ahead = 0;
  const Soon* soon = nullptr;  // so is this
};

// Asks the cache for the next block, `step` bytes for each line that is read of this one. It takes
// one panel after another, as the memory gives one stream faster than four.
struct Prefetch {
  uintptr_t at, panel_end;
  int64_t step, panel_stride, gap;

  template <int kLines>
  void Advance() {
#pragma GCC unroll 4
    for (int i = 0; i < kLines; ++i, at += step)
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    if (__builtin_expect(at >= panel_end, 0)) at += gap, panel_end += panel_stride;
  }
};

template <class F, int kRows, int kPanels>
inline void Tile(const Block& block, int64_t row, int64_t panel, Prefetch& shared) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const int64_t left_row = block.left_row, out_row = block.out_row;
  const int64_t right_row = block.right_row, right_panel = block.right_panel;
  const float* left = block.left + row * left_row;
  const float* right = block.right + panel * right_panel;
  float* out = block.out + row * out_row + panel * kPanel;
  Prefetch prefetch = shared;  // or it would be stored on each turn

  auto next_line = [&]() __attribute__((always_inline)) {
    if (prefetch.step) prefetch.Advance<kPanels>();
    right += right_row;
  };

  // With scales, the sums begin anew in each unit.
  const int64_t runs = F::kIsScaled ? block.units : 1;
  const int64_t lines = F::kIsScaled ? F::kLines - 1 : block.units;
  for (int64_t run = 0; run < runs; ++run) {
    const float* unit = left;
    Floats sums[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i % kRows][i / kRows] = F::First(unit + i % kRows * left_row);
    }
    left += F::kIsScaled ? 2 : 0;
#pragma GCC unroll 1
    for (const float* end = left + lines * F::kSteps; left != end; left += F::kSteps) {
#pragma GCC unroll 4
      for (int step = 0; step < F::kSteps; ++step) {
        // The inner side stays in registers, so it must be the shorter one.
#pragma GCC unroll 32
        for (int i = 0; i < kRows * kVectors; ++i) {
          const int r = kRows > kVectors ? i / kVectors : i % kRows;
          const int v = kRows > kVectors ? i % kVectors : i / kRows;
          const float* line = right + v / kPanelVectors * right_panel;
          sums[r][v] = F::Add(sums[r][v], left + r * left_row + step,
                              F::Right(line, v % kPanelVectors, step));
        }
        // Or the compiler holds what all steps load, and spills the sums to make room.
        if constexpr (F::kSteps > 1) asm volatile("" ::: "memory");
      }
      next_line();
    }
    Floats scales[kVectors];
#pragma GCC unroll 16
    for (int v = 0; F::kIsScaled && v < kVectors; ++v)
      scales[v] = Float32::Right(right + v / kPanelVectors * right_panel, v % kPanelVectors, 0);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      float* to = out + r * out_row;
      const float own_scale = unit[r * left_row];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v, to += kLanes) {
        if constexpr (F::kIsScaled)
          Store(to, Load(to) + F::Total(sums[r][v]) * (scales[v] * own_scale));
        else Store(to, block.accumulate ? Load(to) + sums[r][v] : sums[r][v]);
      }
    }
    if constexpr (F::kIsScaled) next_line();
  }
  shared = prefetch;
}

// Tiles as wide as the registers allow, and narrower ones for what is left.
template <class F, int kRows, int kPanels = 4>
void RowOfTiles(const Block& block, int64_t row, int64_t panel, Prefetch& prefetch) {
  if constexpr (kRows * kPanels * kPanelVectors <= kRegisters * 3 / 4) {
    for (; panel + kPanels <= block.panels; panel += kPanels)
      Tile<F, kRows, kPanels>(block, row, panel, prefetch);
  }
  if constexpr (kPanels > 1) RowOfTiles<F, kRows, kPanels / 2>(block, row, panel, prefetch);
}

template <class F = Float32>
inline void Multiply(const Block& block) {
  constexpr decltype(&RowOfTiles<F, 1>) kByRows[kTileRows] = {
      RowOfTiles<F, 1>, RowOfTiles<F, 2>, RowOfTiles<F, 3>,
      RowOfTiles<F, 4>, RowOfTiles<F, 5>, RowOfTiles<F, 6>};
  // Scales take registers too.
  const int64_t passes = CeilDiv(block.rows, F::kIsScaled ? 4 : kTileRows);
  const int64_t lines = block.units * F::kLines;
  const bool clears = F::kIsScaled && !block.accumulate;  // as each unit adds to `out`
  const int64_t fetching = block.ahead ? Least(passes, 4) : 0;
  const uintptr_t next = reinterpret_cast<uintptr_t>(block.right) + 4 * block.ahead;
  const int64_t panel = 4 * kPanel * lines, stride = 4 * block.right_panel;
  Prefetch prefetch = {next, next + panel, 0, stride, stride - panel};
  for (int64_t pass = 0, row = 0; pass < passes; ++pass) {
    int64_t rows = CeilDiv(block.rows - row, passes - pass);  // 8 rows are 4 and 4, not 6 and 2
    prefetch.step = pass < fetching ? CeilDiv(4 * kPanel, fetching) : 0;
    for (int64_t r = row; r < row + rows; ++r) {
      if (block.soon) block.soon->Fetch(r);
      for (int64_t i = 0; clears && i < block.panels * kPanel; i += kLanes)
        Store(block.out + r * block.out_row + i, Floats{});
    }
    kByRows[rows - 1](block, row, 0, prefetch);
    row += rows;
  }
}

}  // namespace
}  // namespace ifrt::packed
