// FFI calls for a large state, such as a cache of keys and values, that touch only what they must.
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

// The pages take no memory until they are written. See zeros.py.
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

// Copies rows into the result, which has taken over the first operand. See packing/stores.py.
ffi::Error Store(ffi::Buffer<ffi::BF16> array, ffi::Buffer<ffi::BF16> rows,
                 ffi::Buffer<ffi::S64> starts, ffi::ResultBuffer<ffi::BF16> result) {
  const int64_t count = starts.element_count(), size = result->element_count();
  if (array.untyped_data() != result->untyped_data() || count == 0)
    return ffi::Error::InvalidArgument("a store's operands do not fit its result");
  const int64_t width = rows.element_count() / count;
  for (int64_t row = 0; row < count; ++row) {
    if (const int64_t start = starts.typed_data()[row]; start >= 0 && start <= size - width)
      std::memmove(result->typed_data() + start, rows.typed_data() + row * width, 2 * width);
  }
  return {};
}
XLA_FFI_DEFINE_HANDLER(kStore, Store,
                       ffi::Ffi::Bind()
                           .Arg<ffi::Buffer<ffi::BF16>>()
                           .Arg<ffi::Buffer<ffi::BF16>>()
                           .Arg<ffi::Buffer<ffi::S64>>()
                           .Ret<ffi::Buffer<ffi::BF16>>());

}  // namespace

nanobind::dict StateHandlers() {
  nanobind::dict handlers;
  handlers["ifrt_zeros"] = nanobind::capsule(reinterpret_cast<void*>(kZeros));
  handlers["ifrt_packed_store"] = nanobind::capsule(reinterpret_cast<void*>(kStore));
  return handlers;
}

}  // namespace ifrt
