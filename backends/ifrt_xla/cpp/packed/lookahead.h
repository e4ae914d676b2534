// Fetches the next product's weight while a helper has nothing else to do.
//
// With few rows a model is bound by memory, which would rest during all that lies between its
// products. They come in the same order each time, so the last round tells which is next. A wrong
// guess costs only idle time: a prefetch never faults, even of memory that has been freed.
#pragma once

#include <algorithm>
#include <atomic>

#include "work.h"

namespace ifrt::packed {

class Lookahead {
 public:
  // Notes that `weight` has come after the last one, and gives the one that came after it before.
  Bytes Follow(Bytes weight) {
    Entry &before = EntryOf(last_), &after = EntryOf(weight.first);
    last_ = weight.first;
    before.first.store(weight.first, kRelaxed), before.count.store(weight.count, kRelaxed);
    return {after.first.load(kRelaxed), after.count.load(kRelaxed)};
  }

  // The start of one thread's part of `weight`, a page at a time, until `is_needed_elsewhere()`.
  template <class Condition>
  static void Fetch(Bytes weight, int64_t thread, int64_t threads, Condition is_needed_elsewhere) {
    const uintptr_t first = weight.first + weight.count * thread / threads;
    const int64_t count = std::min(weight.count / threads, kMostBytes);
    for (int64_t done = 0; done < count && (done % kPage || !is_needed_elsewhere()); done += kLine)
      __builtin_prefetch(reinterpret_cast<const void*>(first + done), 0, 2);
  }

 private:
  static constexpr int64_t kLine = 64, kPage = 4096, kMostBytes = 512 << 10;
  static constexpr int kEntryBits = 12;
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  struct Entry {
    std::atomic<uintptr_t> first;
    std::atomic<int64_t> count;
  };

  // One table for all threads, as XLA runs a program now on one and now on another.
  static Entry& EntryOf(uintptr_t address) {
    static Entry entries[1 << kEntryBits];
    return entries[uint64_t{address} * 0x9E3779B97F4A7C15 >> (64 - kEntryBits)];
  }

  uintptr_t last_ = 0;
};

}  // namespace ifrt::packed
