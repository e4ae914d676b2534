#include "runtime.h"

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);
  ifrt::DefineOptions(module);
  ifrt::DefineRecords(module);
  ifrt::DefineDispatch(module);
}
