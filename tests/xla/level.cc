// A kernel that knows only XLA's standard interface to custom options, from jax 0.12.2.
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;

// Gives the option "level" whatever its type, or -1.
static ffi::Error Level(ffi::Dictionary options, ffi::ResultBuffer<ffi::F32> out) {
  float& level = *out->typed_data() = -1;
  if (auto v = options.get<int64_t>("level"); v.has_value()) level = *v;
  if (auto v = options.get<float>("level"); v.has_value()) level = *v;
  if (auto v = options.get<bool>("level"); v.has_value()) level = 100 + *v;
  if (auto v = options.get<std::string_view>("level"); v.has_value()) level = 200 + v->size();
  if (auto v = options.get<ffi::Span<const int64_t>>("level"); v.has_value())
    level = 300 + v->size();
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    level, Level, ffi::Ffi::Bind().Ctx<ffi::CustomOptions>().Ret<ffi::Buffer<ffi::F32>>());
