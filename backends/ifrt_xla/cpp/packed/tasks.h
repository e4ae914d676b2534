// The tasks of one call of a kernel, which any number of threads may take.
//
// Each takes tasks until none is left, so helpers that come late or never only leave more to the
// caller. The caller then waits only for tasks that are running, which cannot deadlock.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <future>
#include <thread>
#include <vector>

#include "lookahead.h"
#include "work.h"

namespace ifrt::packed {

// Waking a thread takes about as long as a small product, so a wait is awake at first. It offers
// the core to other threads meanwhile.
template <class Condition>
bool SoonTrue(Condition condition) {
  const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > until) return false;
    std::this_thread::yield();
  }
  return true;
}

class Tasks {
 public:
  Tasks(const Kernel& kernel, const Work& work, const Plan& plan, int64_t threads, Pieces next)
      : kernel_(kernel),
        work_(work),
        plan_(plan),
        next_(next),
        ranges_(threads),
        left_(plan.tasks) {
    for (int64_t i = 0; i < threads; ++i) {
      ranges_[i].next = plan.tasks * i / threads;
      ranges_[i].end = plan.tasks * (i + 1) / threads;
    }
    std::fegetenv(&environment_);
  }

  // For the caller, who must have its `Scratch` already.
  void Finish() {
    Take(0);
    if (!SoonTrue([&] { return left_ == 0; })) ended_.get_future().wait();
  }

  // A helper that comes when `work` is gone finds no task. It then fetches for the next product.
  template <class Condition>
  void Help(Condition is_needed_elsewhere) {
    const size_t own = ++helpers_;
    if (own >= ranges_.size()) return;
    if (left_ > 0) {
      std::fenv_t before;
      std::fegetenv(&before);
      std::fesetenv(&environment_);  // whether subnormals are zero must not depend on the thread
      Take(own);
      std::fesetenv(&before);
    }
    Lookahead::Fetch(next_, own, ranges_.size(), is_needed_elsewhere);
  }

  // Each thread keeps the most that it has needed. packing/ bounds that through the sizes.
  static float* Scratch(int64_t floats) {
    thread_local std::vector<Line> lines;
    try {
      if (size_t needed = floats / kPanel + 1; lines.size() < needed) lines.resize(needed);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
    return lines.data()->floats;
  }

 private:
  // Each thread begins with a range of its own, so that it can prefetch for its next task.
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  struct alignas(64) Line {
    float floats[kPanel];
  };

  void Take(size_t own) {
    Worker worker{Scratch(plan_.scratch_floats)};
    if (worker.scratch == nullptr) return;
    worker.next_call = Lookahead::StartOf(next_, own, ranges_.size());
    int64_t done = 0;
    for (size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(own + i) % ranges_.size()];
      for (int64_t task; (task = range.next++) < range.end; ++done)
        kernel_.run(work_, task, task + 1 < range.end, worker);
    }
    if (done > 0 && left_.fetch_sub(done) == done) ended_.set_value();
  }

  const Kernel& kernel_;
  const Work& work_;
  const Plan plan_;
  const Pieces next_;  // the weight of the product that is likely to follow
  std::vector<Range> ranges_;
  std::atomic<int64_t> left_;
  std::atomic<size_t> helpers_ = 0;
  std::promise<void> ended_;
  std::fenv_t environment_;
};

}  // namespace ifrt::packed
