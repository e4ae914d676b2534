// An FFI call whose result is all zeros, in pages that take no memory until they are written.
#include <nanobind/nanobind.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ifrt {
namespace {

namespace ffi = xla::ffi;

// Only Linux promises that such pages read as zeros afterwards.
bool Discard([[maybe_unused]] char* first, [[maybe_unused]] size_t count) {
#ifdef __linux__
  return madvise(first, count, MADV_DONTNEED) == 0;
#else
  return false;
#endif
}

ffi::Error WriteZeros(ffi::Result<ffi::AnyBuffer> result) {
  char* data = static_cast<char*>(result->untyped_data());
  const size_t size = result->size_bytes(), page = sysconf(_SC_PAGESIZE);
  const size_t before = std::min(-reinterpret_cast<uintptr_t>(data) % page, size);
  const size_t whole = (size - before) / page * page;
  const size_t done = before + (Discard(data + before, whole) ? whole : 0);
  std::memset(data, 0, before);
  std::memset(data + done, 0, size - done);
  return {};
}
XLA_FFI_DEFINE_HANDLER(kZeros, WriteZeros, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

}  // namespace

nanobind::capsule ZerosHandler() { return nanobind::capsule(reinterpret_cast<void*>(kZeros)); }

}  // namespace ifrt
