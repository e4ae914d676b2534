// A product with a packed weight, and what follows it. A task is one strip of a band of rows.
#pragma once

#include "formula.h"
#include "multiply.h"

namespace ifrt::packed {
namespace {

template <bool kUsesDots>
struct Product {
  // A strip of this depth, and the next one, fit a second-level cache of 512 KiB.
  static constexpr int64_t kStrip = 4 * kPanel, kDepth = 768, kBand = 16 * kTileRows;

  // Of equal bands, so that threads which take one each end together and round no row twice.
  static int64_t BandRows(const Formula& formula) {
    return RoundUp(CeilDiv(formula.rows, CeilDiv(formula.rows, kBand)), 4);
  }

  static Plan PlanOf(const Work& work) {
    const Formula& formula = work.formula;
    const int64_t bands = CeilDiv(formula.rows, BandRows(formula));
    return WithFormat<kUsesDots>(work.format, [&](auto format) -> Plan {
      using F = decltype(format);
      const int64_t left = Least(kBand, formula.rows) * PreparedRow<F>(work);
      const int64_t words = CeilDiv(work.depth, F::kDepth) * F::kLines * kStrip;
      const int64_t strips = CeilDiv(formula.columns, kStrip);
      return {bands * strips,
              kBand * kStrip + ScratchFloats(formula, kStrip) + left,
              // With few rows, the time goes to reading the weight.
              Most(formula.rows, 8) * formula.columns * work.depth,
              {reinterpret_cast<uintptr_t>(work.right.data), bands == 1 ? strips : 0, 4 * words}};
    });
  }

  static void Run(const Work& work, int64_t task, bool next_is_ours, Worker& worker) {
    WithFormat<kUsesDots>(work.format, [&](auto format) {
      RunAs<decltype(format)>(work, task, next_is_ours, worker);
    });
  }

  // The words that a row of `left` takes in the scratch memory, or 0 if it is read where it lies.
  template <class F>
  static int64_t PreparedRow(const Work& work) {
    return F::kRoundsLeft || work.depth % F::kDepth ? CeilDiv(work.depth, F::kDepth) * F::kLeft : 0;
  }

  // Where the part's results go, a residual that is added to them, and a share of the next band.
  static Soon NeededSoon(const Work& work, Part part, bool next_is_ours) {
    const Formula& formula = work.formula;
    Soon soon;
    soon.of[0] = {work.out.data + part.row * formula.columns, formula.columns, part.column,
                  part.columns};
    for (const Step* step = formula.steps; step < formula.steps + formula.step_count; ++step) {
      const Strided* input = step->op == Op::kInput ? &formula.inputs[step->a] : nullptr;
      if (input && input->strides[formula.rank] && input->strides[formula.rank - 1]) {
        soon.of[1] = {RowOf(formula, *input, part.row), input->strides[formula.rank - 1],
                      part.column, part.columns};
      }
    }
    if (next_is_ours && part.row + part.rows < formula.rows) {
      const int64_t share = CeilDiv(work.depth, CeilDiv(formula.columns, kStrip));
      soon.of[2] = {work.left.data + (part.row + part.rows) * work.depth, work.depth,
                    part.column / kStrip * share, share};
    }
    return soon;
  }

  template <class F>
  static void RunAs(const Work& work, int64_t task, bool next_is_ours, Worker& worker) {
    const Formula& formula = work.formula;
    const int64_t strips = CeilDiv(formula.columns, kStrip), units = CeilDiv(work.depth, F::kDepth);
    const int64_t band = BandRows(formula);
    const int64_t row = task / strips * band, column = task % strips * kStrip;
    const Part part{row, Least(band, formula.rows - row), column,
                    Least(kStrip, formula.columns - column)};
    const int64_t lines = units * F::kLines, next_strip = (task + 1) % strips * kStrip * lines;
    const int64_t most = CeilDiv(units, CeilDiv(work.depth, kDepth));
    float *sums = worker.scratch, *slots = sums + kBand * kStrip;
    float* out = work.out.data + row * formula.columns + column;

    const float* left = work.left.data + row * work.depth;
    int64_t left_row = work.depth;
    if (const int64_t words = PreparedRow<F>(work)) {
      float* prepared = slots + ScratchFloats(formula, kStrip);
      for (int64_t r = 0; worker.first_row != row && r < part.rows; ++r)
        F::Prepare(left + r * work.depth, work.depth, prepared + r * words, words);
      worker.first_row = row, left = prepared, left_row = words;
    }

    const Soon soon = NeededSoon(work, part, next_is_ours);
    for (int64_t done = 0; done < units; done += most) {
      const int64_t count = Least(most, units - done), unit = F::kLines * kPanel;
      const int64_t at = column * lines + done * unit;
      const bool is_last = done + count == units;
      const uintptr_t here = reinterpret_cast<uintptr_t>(work.right.data + at);
      const int64_t ahead = !is_last           ? count * unit
                            : next_is_ours     ? next_strip - at
                            : worker.next_call ? int64_t(worker.next_call - here) / 4
                                               : 0;
      Multiply<F>({left + done * F::kLeft, left_row, work.right.data + at, kPanel, lines * kPanel,
                   sums, kStrip, part.rows, CeilDiv(part.columns, kPanel), count, done > 0, ahead,
                   is_last ? &soon : nullptr});
    }
    if (!next_is_ours) worker.next_call = 0;  // it is fetched now
    Evaluate(formula, part, sums, kStrip, out, formula.columns, slots);
  }
};

}  // namespace
}  // namespace ifrt::packed
