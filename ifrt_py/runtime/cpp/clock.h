#pragma once

#include <time.h>

#include <cstdint>

namespace ifrt {

// The clock of `time.monotonic_ns`.
inline int64_t MonotonicNs() {
  timespec now;
#ifdef __APPLE__
  clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return int64_t{now.tv_sec} * 1'000'000'000 + now.tv_nsec;
}

}  // namespace ifrt
