// Turns a call's arrays and attributes into `Work`.
//
// A module from a file may name these kernels too, so every index and stride is checked.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "work.h"
#include "xla/ffi/api/ffi.h"

namespace ifrt::packed {

namespace ffi = xla::ffi;
using Numbers = ffi::Span<const int64_t>;

class Decoder {
 public:
  // Each operand has `rank + 2` of the `strides`, and so has the result.
  Decoder(ffi::RemainingArgs args, Numbers strides, Work& work)
      : args_(args), strides_(strides), work_(work), formula_(work.formula) {}

  // `sizes` has the axes of the rows, and then the columns, the depth and the values' columns.
  bool Decode(Kernel Kernels::* kernel, ffi::AnyBuffer out, Numbers sizes, Numbers steps) {
    if (kernel == &Kernels::lookup) return DecodeLookup(out, sizes);
    const bool is_rows = kernel == &Kernels::rows, is_product = kernel == &Kernels::product;
    const size_t own = is_rows ? 0 : is_product ? 3 : 4;
    if (!TakeSizes(sizes) || args_.size() < own || args_.size() - own > kMaxSteps ||
        strides_.size() != (args_.size() + 1) * (formula_.rank + 2))
      return false;
    const int64_t rows = formula_.rows, columns = formula_.columns, depth = work_.depth;
    if (is_product) {
      work_.left = Dense(Operand(0), rows, depth);
      if (Operand(2).size_bytes() < sizeof(int64_t)) return false;
      TakeWeight(Operand(1), *static_cast<const int64_t*>(Operand(2).untyped_data()));
    } else if (!is_rows) {
      // Each may be a slice of its operand. The fourth operand says where they start.
      if (Operand(3).size_bytes() != 3 * sizeof(int64_t)) return false;
      const auto* starts = static_cast<const int64_t*>(Operand(3).untyped_data());
      work_.left = Strides(0, Operand(0), {depth}, starts[0]);
      const ffi::DataType type = Operand(1).element_type();
      work_.format = type == ffi::F16    ? Format::kFloat16
                     : type == ffi::BF16 ? Format::kBfloat16
                                         : Format::kFloat32;
      const ffi::DataType wanted = work_.format == Format::kFloat32 ? ffi::F32 : type;
      work_.right = Strides(1, Operand(1), {columns, depth}, starts[1], wanted);
      work_.values = Strides(2, Operand(2), {columns, work_.value_columns}, starts[2], wanted);
      work_.out = Strides(args_.size(), out, {work_.value_columns});
      fits_ &= ColumnStride(work_.left) == 1 && ColumnStride(work_.out) == 1;
    }
    if (is_rows || is_product) work_.out = Dense(out, rows, columns);
    for (size_t i = own; i < args_.size(); ++i) {
      formula_.inputs[i - own] = Strides(i, Operand(i), {columns});
      fits_ &= ColumnStride(formula_.inputs[i - own]) <= 1;
    }
    return fits_ && TakeSteps(steps, args_.size() - own, !is_rows);
  }

 private:
  static constexpr int64_t kMaxSize = INT32_MAX;  // so that no product of two overflows

  // The operands are the indices and the table.
  bool DecodeLookup(ffi::AnyBuffer out, Numbers sizes) {
    if (!TakeSizes(sizes) || args_.size() != 2) return false;
    work_.indices = static_cast<const int64_t*>(Operand(0).untyped_data());
    work_.out = Dense(out, formula_.rows, work_.depth);
    TakeWeight(Operand(1), 0);
    return fits_ && Operand(0).size_bytes() == formula_.rows * sizeof(int64_t);
  }

  bool TakeSizes(Numbers sizes) {
    auto is_size = [](int64_t n) { return 0 < n && n <= kMaxSize; };
    if (sizes.size() < 4 || !std::all_of(sizes.begin(), sizes.end(), is_size)) return false;
    formula_.sizes = sizes.begin(), formula_.rank = sizes.size() - 3, formula_.rows = 1;
    for (int64_t axis = 0; axis < formula_.rank; ++axis) {
      if (!is_size(formula_.rows *= sizes[axis])) return false;
    }
    formula_.columns = sizes[formula_.rank];
    work_.depth = sizes[formula_.rank + 1], work_.value_columns = sizes[formula_.rank + 2];
    return true;
  }

  bool TakeSteps(Numbers steps, int64_t inputs, bool has_product) {
    formula_.steps = reinterpret_cast<const Step*>(steps.begin());
    formula_.step_count = steps.size() * sizeof(int64_t) / sizeof(Step), formula_.slots = 0;
    for (int64_t n = 0; n < formula_.step_count; ++n) {
      const Step& step = formula_.steps[n];
      auto below = [](int64_t index, int64_t end) { return 0 <= index && index < end; };
      const bool reads_well = step.op == Op::kProduct ? has_product
                              : step.op == Op::kInput
                                  ? below(step.a, inputs)
                                  : step.op == Op::kConstant ||
                                        (below(step.a, n) && below(step.b, n) && below(step.c, n));
      if (!reads_well || step.op < Op::kProduct || step.op > Op::kRowMax) return false;
      if (!below(step.slot, kMaxSteps) || n >= kMaxSteps) return false;
      formula_.slots = std::max(formula_.slots, step.slot + 1);
    }
    return formula_.step_count > 0;
  }

  // The weight is one of a stack. Its index is clamped, as that of a dynamic slice is.
  // The last of the sizes is its format, from 1. A line before the stack says whether weights of
  // float32 have turned out to fit bfloat16, and so fill only the first half of the array.
  void TakeWeight(ffi::AnyBuffer stack, int64_t index) {
    const int64_t words = stack.element_type() == ffi::U32 ? stack.element_count() - kPanel : 0;
    work_.format = Format(work_.value_columns - 1);
    if (!(fits_ &= work_.format <= Format::kBothInt8 && words >= MatrixWords())) return;
    index = std::clamp<int64_t>(index, 0, words / MatrixWords() - 1);
    if (work_.format == Format::kFloat32 && *static_cast<const uint32_t*>(stack.untyped_data()))
      work_.format = Format::kBfloat16;
    work_.right = {Data(stack) + kPanel + index * MatrixWords(), nullptr};
  }

  int64_t MatrixWords() const {
    const int64_t depth = work_.depth, groups = (depth + kGroup - 1) / kGroup;
    const int64_t lines = work_.format == Format::kFloat32    ? depth
                          : work_.format == Format::kBothInt8 ? groups * (kGroup / 4 + 1)
                                                              : (depth + 1) / 2;
    return (formula_.columns + kPanel - 1) / kPanel * kPanel * lines;
  }

  Strided Dense(ffi::AnyBuffer array, int64_t rows, int64_t columns) {
    fits_ &= Count(array, ffi::F32) == rows * columns;
    return {Data(array), nullptr};
  }

  Strided Strides(size_t place, ffi::AnyBuffer array, std::initializer_list<int64_t> more,
                  int64_t start = 0, ffi::DataType type = ffi::F32) {
    const int64_t* strides = strides_.begin() + place * (formula_.rank + 2);
    fits_ &= start >= 0;
    int64_t room = fits_ ? Count(array, type) - 1 - start : -1;
    for (int64_t axis = 0; axis < formula_.rank + int64_t(more.size()) && fits_; ++axis) {
      int64_t size =
          axis < formula_.rank ? formula_.sizes[axis] : more.begin()[axis - formula_.rank];
      fits_ &= strides[axis] >= 0 && room >= 0 && (size == 1 || strides[axis] <= room / (size - 1));
      if (fits_) room -= (size - 1) * strides[axis];
    }
    const int64_t skipped = fits_ ? start * ffi::ByteWidth(type) : 0;
    return {reinterpret_cast<float*>(static_cast<char*>(array.untyped_data()) + skipped), strides};
  }

  int64_t ColumnStride(const Strided& array) const { return array.strides[formula_.rank]; }
  ffi::AnyBuffer Operand(size_t index) const { return *args_.get<ffi::AnyBuffer>(index); }
  static float* Data(ffi::AnyBuffer array) { return static_cast<float*>(array.untyped_data()); }
  static int64_t Count(ffi::AnyBuffer array, ffi::DataType type) {
    return array.element_type() == type ? array.element_count() : 0;
  }

  const ffi::RemainingArgs args_;
  const Numbers strides_;
  Work& work_;
  Formula& formula_;
  bool fits_ = true;
};

}  // namespace ifrt::packed
