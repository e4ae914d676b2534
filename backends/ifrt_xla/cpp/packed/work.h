// What the FFI handlers give the kernels to do. packing/calls.py fills these in.
#pragma once

#include <cstdint>

namespace ifrt::packed {

// A packed matrix is [panels][lines][kPanel] words of 32 bits, so that a line is a cache line. It
// has one or more terms of each column's sum. packing/formats.py writes it; formats.h reads it.
constexpr int64_t kPanel = 16;
constexpr int kMaxSteps = 64;

// With the last two, the other factor is rounded to the same type.
enum class Format : uint32_t { kFloat32, kBfloat16, kFloat16, kBothBfloat16, kBothInt8 };

// In int8, so many terms share a scale. A line of scales follows their lines.
constexpr int64_t kGroup = 64;

// packing/formula.py lists the same names in the same order.
enum class Op : int64_t {
  kProduct,
  kInput,
  kConstant,
  kNegate,
  kAbs,
  kSquare,
  kSqrt,
  kRsqrt,
  kExponential,
  kTanh,
  kLogistic,
  kErf,
  kErfc,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kEq,
  kNe,
  kLt,
  kLe,
  kGt,
  kGe,
  kSelect,
  kRowSum,
  kRowMax,
};

// `a`, `b` and `c` number earlier steps. For kInput `a` numbers an input, and for kConstant it has
// the bits of a float. `slot` says where in the scratch memory the result goes.
struct Step {
  Op op;
  int64_t slot, a, b, c;
};

// An array's stride along each axis of the rows, and then along the columns.
struct Strided {
  float* data;
  const int64_t* strides;
};

// Elementwise ops and reductions of rows, on a matrix whose rows may span several axes.
struct Formula {
  const Step* steps;
  int64_t step_count, slots;
  const int64_t* sizes;  // of the rows' axes
  int64_t rank, rows, columns;
  Strided inputs[kMaxSteps];
};

struct Work {
  Formula formula;
  Strided out;
  // A product: out = formula(left * right), where `right` is packed.
  // Attention: out = formula(left * right) * values. Here `right` and `values` have one more
  // stride, along `depth` and along `value_columns`, and only the last axis of rows shares them.
  Strided left, right, values;
  int64_t depth, value_columns;
  Format format;  // of a packed `right`; for attention, that of the elements of both
  // A lookup: each row of `out` is the column of the packed `right` that its index names.
  const int64_t* indices;
};

// A weight of which each task reads the next equal piece.
struct Pieces {
  uintptr_t first = 0;
  int64_t count = 0, bytes_each = 0;
};

// Tasks write disjoint parts of `out`, and what they write does not depend on who runs them.
struct Plan {
  int64_t tasks, scratch_floats;
  int64_t cost;  // about the number of multiplications that take as long
  Pieces weight;
};

// What one thread keeps from one task of a call to the next.
struct Worker {
  float* scratch;
  const void *keys = nullptr, *values = nullptr;   // those that attention has packed there
  int64_t first_row = -1;                          // of the band that a product has rounded there
  uintptr_t next_call = 0;                         // where it will likely read first in that call
};

struct Kernel {
  Plan (*plan)(const Work&);
  void (*run)(const Work&, int64_t task, bool next_is_ours, Worker&);
};

struct Kernels {
  Kernel product, rows, attention, lookup;
};

// kernels.cc is compiled once for each of these that the platform has. The compilation for
// AVX-512 also gives `avx512dot`, which uses those of these instructions that the processor has.
extern const Kernels avx512dot, avx512, avx2, neon;

struct DotProducts {
  bool bfloat16, int8;
};
extern const DotProducts dot_products;

}  // namespace ifrt::packed
