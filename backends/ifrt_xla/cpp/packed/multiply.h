// Multiplies a block of rows with a few panels, in tiles that stay in the registers.
//
// Each sum runs along the depth in order, so a row's result does not depend on its neighbours.
#pragma once

#include "formats.h"

namespace ifrt::packed {
namespace {

constexpr int kTileRows = 6, kPanelVectors = kPanel / kLanes;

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
  // So are the rows that the caller will write next, if it gives them.
  const float* later = nullptr;
  int64_t later_row = 0;
};

// What one row of tiles asks the cache for: a part of the next block, a few bytes on each turn.
struct Prefetch {
  int64_t first_byte, step;
};

template <class F, int kRows, int kPanels>
inline void Tile(const Block& block, int64_t row, int64_t panel, Prefetch prefetch) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const int64_t left_row = block.left_row, out_row = block.out_row;
  const int64_t right_row = block.right_row, right_panel = block.right_panel;
  const float* left = block.left + row * left_row;
  const float* right = block.right + panel * right_panel;
  float* out = block.out + row * out_row + panel * kPanel;
  uintptr_t wanted = reinterpret_cast<uintptr_t>(right) + prefetch.first_byte;

  auto next_line = [&]() __attribute__((always_inline)) {
    if (prefetch.step) {
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p)
        __builtin_prefetch(reinterpret_cast<const float*>(wanted) + p * right_panel, 0, 2);
    }
    right += right_row, wanted += prefetch.step;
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
        if constexpr (F::kIsScaled) Store(to, Load(to) + F::Total(sums[r][v]) * (scales[v] * own_scale));
        else Store(to, block.accumulate ? Load(to) + sums[r][v] : sums[r][v]);
      }
    }
    if constexpr (F::kIsScaled) next_line();
  }
}

// Tiles as wide as the registers allow, and narrower ones for what is left.
template <class F, int kRows, int kPanels = 4>
void RowOfTiles(const Block& block, int64_t row, int64_t panel, Prefetch prefetch) {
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
  const int64_t fetching = block.ahead ? Least(passes, 4) : 0;
  for (int64_t pass = 0, row = 0; pass < passes; ++pass) {
    int64_t rows = CeilDiv(block.rows - row, passes - pass);  // 8 rows are 4 and 4, not 6 and 2
    int64_t step = pass < fetching ? CeilDiv(4 * kPanel, fetching) : 0;
    for (int64_t r = row; r < row + rows; ++r) {
      for (int64_t p = 0; block.later && p < block.panels; ++p)
        __builtin_prefetch(block.later + r * block.later_row + p * kPanel, 1, 2);
      for (int64_t i = 0; F::kIsScaled && !block.accumulate && i < block.panels * kPanel; i += kLanes)
        Store(block.out + r * block.out_row + i, Floats{});
    }
    kByRows[rows - 1](block, row, 0, {4 * block.ahead + pass * step * lines, step});
    row += rows;
  }
}

}  // namespace
}  // namespace ifrt::packed
