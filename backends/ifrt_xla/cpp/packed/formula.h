// Works out a `Formula` step by step, on a few rows at a time, so that all stays in the cache.
#pragma once

#include "vector.h"
#include "work.h"

namespace ifrt::packed {
namespace {

constexpr int64_t kSlotFloats = 1024;

// The result of a step. A stride of 0 repeats one vector down the rows or along them.
// It fits two registers. Returned in memory, it would wait for all the step's stores to land.
struct Value {
  const float* data;
  int64_t row : 56, vector : 8;

  Floats at(int64_t r, int64_t v) const { return Load(data + r * row + v * vector); }
};

// A rectangle of the formula's matrix.
struct Part {
  int64_t row, rows, column, columns;
};

inline int64_t LastAxis(const Formula& formula) { return formula.sizes[formula.rank - 1]; }

template <class T = float>
inline T* RowOf(const Formula& formula, const Strided& array, int64_t row) {
  T* found = reinterpret_cast<T*>(array.data);
  for (int64_t axis = formula.rank - 1; axis > 0; row /= formula.sizes[axis--])
    found += row % formula.sizes[axis] * array.strides[axis];
  return found + row * array.strides[0];
}

// The odd cache line keeps the slots from competing for one set of the cache.
inline int64_t SlotFloats(int64_t columns) {
  return Most(kSlotFloats, RoundUp(columns, kPanel)) + kPanel;
}
inline int64_t ScratchFloats(const Formula& formula, int64_t columns) {
  return formula.slots * SlotFloats(columns);
}

// The steps on one part, whose rows fit a slot and differ only in their last axis.
class Evaluation {
 public:
  Evaluation(const Formula& formula, Part part, Value product)
      : formula_(formula),
        part_(part),
        vectors_(CeilDiv(part.columns, kLanes)),
        product_(product) {}

  void Run(float* scratch, float* out, int64_t out_row) {
    const int64_t last = formula_.step_count - 1, slot_floats = SlotFloats(part_.columns);
    for (int64_t n = 0; n <= last; ++n) {
      const Step& step = formula_.steps[n];
      bool is_direct = n == last && step.op < Op::kRowSum && part_.columns % kLanes == 0;
      to_ = is_direct ? out : scratch + step.slot * slot_floats;
      direct_row_ = is_direct ? out_row : 0;
      values_[n] = Apply(step);
    }
    const Value& result = values_[last];
    for (int64_t r = 0; result.data != out && r < part_.rows; ++r) {
      if (result.vector) Copy(result.data + r * result.row, out + r * out_row, part_.columns);
      else
        for (int64_t c = 0; c < part_.columns; ++c)
          out[r * out_row + c] = result.data[r * result.row];
    }
  }

 private:
  Value Apply(const Step& step) {
    using F = Floats;
    auto flag = [](Ints truth) { return truth ? Splat(1) : F{}; };
    auto one = [&](auto f) { return Map(f, values_[step.a]); };
    auto two = [&](auto f) { return Map(f, values_[step.a], values_[step.b]); };
    switch (step.op) {
      case Op::kProduct: return product_;
      case Op::kInput: return Input(formula_.inputs[step.a]);
      case Op::kConstant: return Map([&] { return F(int32_t(step.a) + Ints{}); });
      case Op::kNegate: return one([](F x) { return -x; });
      case Op::kAbs: return one([](F x) { return Abs(x); });
      case Op::kSquare: return one([](F x) { return x * x; });
      case Op::kSqrt: return one([](F x) { return Sqrt(x); });
      case Op::kRsqrt: return one([](F x) { return 1.f / Sqrt(x); });
      case Op::kExponential: return one([](F x) { return Exp(x); });
      case Op::kTanh: return one([](F x) { return Tanh(x); });
      case Op::kLogistic: return one([](F x) { return Logistic(x); });
      case Op::kErf: return one([](F x) { return Erf(x); });
      case Op::kErfc: return one([](F x) { return Erfc(x); });
      case Op::kAdd: return two([](F a, F b) { return a + b; });
      case Op::kSubtract: return two([](F a, F b) { return a - b; });
      case Op::kMultiply: return two([](F a, F b) { return a * b; });
      case Op::kDivide: return two([](F a, F b) { return a / b; });
      case Op::kMaximum: return two([](F a, F b) { return Maximum(a, b); });
      case Op::kMinimum: return two([](F a, F b) { return Minimum(a, b); });
      case Op::kEq: return two([&](F a, F b) { return flag(a == b); });
      case Op::kNe: return two([&](F a, F b) { return flag(a != b); });
      case Op::kLt: return two([&](F a, F b) { return flag(a < b); });
      case Op::kLe: return two([&](F a, F b) { return flag(a <= b); });
      case Op::kGt: return two([&](F a, F b) { return flag(a > b); });
      case Op::kGe: return two([&](F a, F b) { return flag(a >= b); });
      case Op::kSelect:
        return Map([](F truth, F a, F b) { return truth != 0.f ? a : b; }, values_[step.a],
                   values_[step.b], values_[step.c]);
      case Op::kRowSum: return EachRow([&](int64_t r) { return RowSum(values_[step.a], r); });
      case Op::kRowMax: return EachRow([&](int64_t r) { return RowMax(values_[step.a], r); });
    }
    __builtin_unreachable();
  }

  // What all operands repeat is worked out once, unless the result goes straight to the output.
  template <class F, class... Values>
  __attribute__((noinline, flatten)) Value Map(F f, Values... operands) const {
    const bool is_tall = (direct_row_ || ... || operands.row);
    const bool is_wide = (direct_row_ || ... || operands.vector);
    const int64_t rows = is_tall ? part_.rows : 1, vectors = is_wide ? vectors_ : 1;
    const int64_t stride = direct_row_ ? direct_row_ : vectors * kLanes;
    float* const to = to_;
    for (int64_t r = 0; r < rows; ++r) {
#pragma GCC unroll 2
      for (int64_t v = 0; v < vectors; ++v)
        Store(to + r * stride + v * kLanes, f(operands.at(r, v)...));
    }
    return {to, is_tall ? stride : 0, is_wide ? kLanes : 0};
  }

  template <class F>
  __attribute__((noinline, flatten)) Value EachRow(F f) const {
    for (int64_t r = 0; r < part_.rows; ++r) Store(to_ + r * kLanes, f(r));
    return {to_, kLanes, 0};
  }

  template <class F>
  Floats Reduce(F f, float identity, Value x, int64_t r) const {
    // Two chains, so that one does not wait for the other. A term's place in them does not depend
    // on the row's length, so neither does a softmax over masked keys, not even in its last bit.
    const int64_t last = vectors_ - 1;
    Floats even = Splat(identity), odd = even;
    int64_t v = 0;
    for (; v + 1 < last; v += 2) even = f(even, x.at(r, v)), odd = f(odd, x.at(r, v + 1));
    const Floats end = FirstLanes(x.at(r, last), part_.columns - last * kLanes, identity);
    if (v < last) even = f(even, x.at(r, v)), odd = f(odd, end);
    else even = f(even, end);
    return AcrossLanes(f(odd, even), f);
  }

  Floats RowSum(Value x, int64_t r) const {
    return Reduce([](Floats a, Floats b) { return a + b; }, 0, x, r);
  }

  // A bare comparison is much faster, and is wrong only about NaNs and the sign of a zero.
  Floats RowMax(Value x, int64_t r) const {
    Floats most = Reduce([](Floats a, Floats b) { return a > b ? a : b; }, -kInfinity, x, r);
    if (float sum = RowSum(x, r)[0]; sum == sum && most[0] != 0) return most;
    return Reduce(Maximum, -kInfinity, x, r);
  }

  Value Input(const Strided& input) const {
    const int64_t row = input.strides[formula_.rank - 1], column = input.strides[formula_.rank];
    const float* from = RowOf(formula_, input, part_.row) + part_.column * column;
    if (column && part_.columns % kLanes == 0) return {from, row, kLanes};
    const int64_t stride = column ? vectors_ * kLanes : kLanes;
    for (int64_t r = 0; r < (row ? part_.rows : 1); ++r) {
      float* to = to_ + r * stride;
      Store(to + stride - kLanes, Splat(from[r * row]));
      if (column) Copy(from + r * row, to, part_.columns);
    }
    return {to_, row ? stride : 0, column ? kLanes : 0};
  }

  const Formula& formula_;
  const Part part_;
  const int64_t vectors_;
  const Value product_;
  float* to_;
  int64_t direct_row_;  // the output's stride, while a step writes there
  Value values_[kMaxSteps];
};

// `product` and `out` begin at the part's corner. They may be the same memory.
inline void Evaluate(const Formula& formula, Part part, const float* product, int64_t product_row,
                     float* out, int64_t out_row, float* scratch) {
  const int64_t most = Most(1, kSlotFloats / RoundUp(part.columns, kPanel));
  for (int64_t done = 0, rows; done < part.rows; done += rows) {
    const int64_t row = part.row + done;
    rows = Least(Least(most, part.rows - done), LastAxis(formula) - row % LastAxis(formula));
    Evaluation(formula, {row, rows, part.column, part.columns},
               {product + done * product_row, product_row, kLanes})
        .Run(scratch, out + done * out_row, out_row);
  }
}

}  // namespace
}  // namespace ifrt::packed
