// The threads of XLA's pool that help one calling thread.
//
// A model is a row of short calls, so a helper stays for a moment after each, in case another
// follows. Callers that run at once divide the cores among them, and no helper stays then.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>

#include "lookahead.h"
#include "tasks.h"
#include "xla/ffi/api/ffi.h"

namespace ifrt::packed {

namespace ffi = xla::ffi;

class Helpers {
 public:
  static ffi::Error Run(ffi::ThreadPool pool, const Kernel& kernel, const Work& work) {
    thread_local const auto own = std::make_shared<Helpers>();
    const Plan plan = kernel.plan(work);
    Worker worker{Tasks::Scratch(plan.scratch_floats)};
    if (worker.scratch == nullptr)
      return {ffi::ErrorCode::kResourceExhausted, "no memory for a packed kernel"};

    const int64_t share = pool.num_threads() / ++callers_;
    const int64_t threads =
        std::max<int64_t>(1, std::min({share, plan.tasks, plan.cost / kLeastCost}));
    if (threads == 1) {
      for (int64_t task = 0; task < plan.tasks; ++task)
        kernel.run(work, task, task + 1 < plan.tasks, worker);
    } else {
      if (plan.weight.count) own->next_weight_ = own->lookahead_.Follow(plan.weight);
      const auto tasks = std::make_shared<Tasks>(kernel, work, plan, threads, own->next_weight_);
      for (int64_t missing = own->Offer(tasks, threads - 1); missing > 0; --missing)
        pool.Schedule([helpers = own] { helpers->Help(); });
      tasks->Finish();
    }
    --callers_;
    return ffi::Error::Success();
  }

 private:
  static constexpr int64_t kLeastCost = 100'000;  // of a thread's part: two or three microseconds
  static inline std::atomic<int64_t> callers_ = 0;

  // Gives the number of helpers that have to be asked for.
  int64_t Offer(std::shared_ptr<Tasks> tasks, int64_t wanted) {
    std::lock_guard lock(mutex_);
    latest_ = std::move(tasks), ++offers_;
    const int64_t missing = std::max<int64_t>(0, wanted - present_);
    present_ += missing;
    return missing;
  }

  void Help() {
    for (uint64_t seen = 0;;) {
      std::shared_ptr<Tasks> tasks;
      {
        std::lock_guard lock(mutex_);
        if (offers_ == seen) return void(--present_);
        tasks = latest_, seen = offers_;
      }
      auto is_needed_elsewhere = [&] { return offers_ != seen || callers_ > 1; };
      tasks->Help(is_needed_elsewhere);
      SoonTrue(is_needed_elsewhere);
    }
  }

  Lookahead lookahead_;  // these two are the caller's alone
  Pieces next_weight_;

  std::mutex mutex_;
  std::shared_ptr<Tasks> latest_;
  std::atomic<uint64_t> offers_ = 0;
  int64_t present_ = 0;  // with those that the pool has not started yet
};

}  // namespace ifrt::packed
