#include "run.h"

namespace ifrt {
nanobind::dict StateHandlers();
namespace packed {
nanobind::dict Handlers();
}
}  // namespace ifrt

NB_MODULE(_native, module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  using ifrt::Run;
  nb::set_leak_warnings(false);
  Run::Define();
  module.def(
      "new_run",
      [](int32_t id, nb::tuple ordinals, nb::handle options) {
        return Run::New(id, ordinals, options);
      },
      "id"_a, "ordinals"_a, "options"_a.none() = nb::none());
  module.def("probe_handlers", ifrt::ProbeHandlers);
  module.def("packed_handlers", ifrt::packed::Handlers);
  module.def("state_handlers", ifrt::StateHandlers);
  ifrt::DefineStreamFinder(module);
  ifrt::DefineShortcuts(module);
  ifrt::DefineSignatures(module);
}
