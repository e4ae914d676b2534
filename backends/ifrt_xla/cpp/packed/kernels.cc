// The kernels for one instruction set, whose name the build gives as IFRT_INSTRUCTION_SET.
#include "attention.h"
#include "lookup.h"
#include "product.h"

namespace ifrt::packed {
namespace {

// A formula by itself, such as a norm or a softmax. A task is a band of rows.
struct Rows {
  static int64_t Band(const Formula& formula) { return CeilDiv(8 * kSlotFloats, formula.columns); }

  static Plan PlanOf(const Work& work) {
    const Formula& formula = work.formula;
    return {CeilDiv(formula.rows, Band(formula)), ScratchFloats(formula, formula.columns),
            2 * formula.step_count * formula.rows * formula.columns};
  }

  static void Run(const Work& work, int64_t task, bool, Worker& worker) {
    const Formula& formula = work.formula;
    const int64_t row = task * Band(formula), rows = Least(Band(formula), formula.rows - row);
    Evaluate(formula, {row, rows, 0, formula.columns}, nullptr, 0,
             work.out.data + row * formula.columns, formula.columns, worker.scratch);
  }
};

template <bool kUsesDots>
constexpr Kernels kKernels = {{Product<kUsesDots>::PlanOf, Product<kUsesDots>::Run},
                              {Rows::PlanOf, Rows::Run},
                              {Attention::PlanOf, Attention::Run},
                              {Lookup::PlanOf, Lookup::Run}};

}  // namespace

const Kernels IFRT_INSTRUCTION_SET = kKernels<false>;
#if defined(__AVX512F__)
const Kernels avx512dot = kKernels<true>;
#endif

}  // namespace ifrt::packed
