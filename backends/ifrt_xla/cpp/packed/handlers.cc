// The FFI calls that packing/calls.py writes. XLA keeps their attributes alive with the code.
#include <nanobind/nanobind.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "decoder.h"
#include "helpers.h"

namespace ifrt::packed {
namespace {

namespace nb = nanobind;

template <const Kernels& kernels, Kernel Kernels::* kernel>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
                  Numbers sizes, Numbers steps, Numbers strides) {
  Work work;
  if (!Decoder(args, strides, work).Decode(kernel, *out, sizes, steps))
    return ffi::Error::InvalidArgument("a packed kernel's attributes do not fit its arrays");
  return Helpers::Run(pool, kernels.*kernel, work);
}

template <const Kernels& kernels, Kernel Kernels::* kernel>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .Ret<ffi::AnyBuffer>()
                             .Attr<Numbers>("sizes")
                             .Attr<Numbers>("steps")
                             .Attr<Numbers>("strides")
                             .To(Handle<kernels, kernel>)
                             .release();
  return handler->Call(frame);
}

template <const Kernels& kernels>
nb::dict HandlersOf() {
  nb::dict handlers;
  auto add = [&](const char* name, XLA_FFI_Handler* handler) {
    handlers[name] = nb::capsule(reinterpret_cast<void*>(handler));
  };
  add("product", Handler<kernels, &Kernels::product>);
  add("rows", Handler<kernels, &Kernels::rows>);
  add("attention", Handler<kernels, &Kernels::attention>);
  add("lookup", Handler<kernels, &Kernels::lookup>);
  return handlers;
}

#if defined(__x86_64__)
// Older compilers' `__builtin_cpu_supports` does not know all of these.
bool HasFeature(unsigned leaf, unsigned subleaf, int which_register, int bit) {
  unsigned found[4] = {};
  __get_cpuid_count(leaf, subleaf, found, found + 1, found + 2, found + 3);
  return found[which_register] >> bit & 1;
}
#endif

}  // namespace

#if defined(__x86_64__)
const DotProducts dot_products = {/*AVX512_BF16*/ HasFeature(7, 1, 0, 5),
                                  /*AVX512_VNNI*/ HasFeature(7, 0, 2, 11)};
#endif

// The handlers of each instruction set that this processor has, the fastest set first.
nb::dict Handlers() {
  nb::dict sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
    if (dot_products.bfloat16 || dot_products.int8) sets["avx512dot"] = HandlersOf<avx512dot>();
    sets["avx512"] = HandlersOf<avx512>();
  }
  const bool has_f16c = HasFeature(1, 0, 2, 29);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c)
    sets["avx2"] = HandlersOf<avx2>();
#elif defined(__aarch64__)
  sets["neon"] = HandlersOf<neon>();
#endif
  return sets;
}

}  // namespace ifrt::packed
