// Finds the next product's weight, so that threads can fetch it when they are done with this one.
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
  Pieces Follow(Pieces weight) {
    Entry &before = EntryOf(last_), &after = EntryOf(weight.first);
    last_ = weight.first;
    before.first.store(weight.first, kRelaxed), before.count.store(weight.count, kRelaxed);
    before.bytes_each.store(weight.bytes_each, kRelaxed);
    return {after.first.load(kRelaxed), after.count.load(kRelaxed),
            after.bytes_each.load(kRelaxed)};
  }

  // Where the range of one thread's tasks begins.
  static uintptr_t StartOf(Pieces weight, int64_t thread, int64_t threads) {
    return weight.first + weight.count * thread / threads * weight.bytes_each;
  }

  // From there on, a page at a time, until `is_needed_elsewhere()`.
  template <class Condition>
  static void Fetch(Pieces weight, int64_t thread, int64_t threads, Condition is_needed_elsewhere) {
    const uintptr_t first = StartOf(weight, thread, threads);
    const int64_t count = std::min(weight.count * weight.bytes_each / threads, kMostBytes);
    for (int64_t done = 0; done < count && (done % kPage || !is_needed_elsewhere()); done += kLine)
      __builtin_prefetch(reinterpret_cast<const void*>(first + done), 0, 2);
  }

 private:
  static constexpr int64_t kLine = 64, kPage = 4096, kMostBytes = 512 << 10;
  static constexpr int kEntryBits = 12;
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  struct Entry {
    std::atomic<uintptr_t> first;
    std::atomic<int64_t> count, bytes_each;
  };

  // One table for all threads, as XLA runs a program now on one and now on another.
  static Entry& EntryOf(uintptr_t address) {
    static Entry entries[1 << kEntryBits];
    return entries[uint64_t{address} * 0x9E3779B97F4A7C15 >> (64 - kEntryBits)];
  }

  uintptr_t last_ = 0;
};

}  // namespace ifrt::packed
