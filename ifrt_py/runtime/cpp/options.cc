// Makes `ExecuteOptions(custom_options={...})`, for a dict of values that need no converting.
#include "runtime.h"

namespace ifrt {
namespace {

nb::handle defaults, map_type;
Py_ssize_t max_entries = -1, max_bytes = 0;  // until `use_options`, nothing is plain

// The size that counts towards the limit, or -1 if the Python code has to look at the value.
Py_ssize_t PlainSize(PyObject* value) {
  if (PyUnicode_CheckExact(value))
    return PyUnicode_IS_ASCII(value) ? PyUnicode_GET_LENGTH(value) : -1;
  int overflow = 0;
  if (PyLong_CheckExact(value)) PyLong_AsLongLongAndOverflow(value, &overflow);
  const bool number = PyLong_CheckExact(value) || PyBool_Check(value) || PyFloat_CheckExact(value);
  return number && overflow == 0 ? 8 : -1;
}

bool IsPlain(PyObject* map) {
  Py_ssize_t position = 0, bytes = 0;
  for (PyObject *key, *value; PyDict_Next(map, &position, &key, &value);) {
    const Py_ssize_t key_size = PyUnicode_CheckExact(key) ? PlainSize(key) : -1;
    const Py_ssize_t value_size = PlainSize(value);
    if (key_size <= 0 || value_size < 0) return false;
    bytes += key_size + value_size;
  }
  return bytes <= max_bytes && PyDict_GET_SIZE(map) <= max_entries;
}

[[gnu::noinline]] nb::object ConstructInPython(PyObject* type, PyObject* const* args,
                                               Py_ssize_t count, PyObject* names) {
  nb::list positional;
  nb::dict keywords;
  for (Py_ssize_t i = 0; i < count; ++i) positional.append(nb::handle(args[i]));
  for (Py_ssize_t i = 0; names != nullptr && i < PyTuple_GET_SIZE(names); ++i) {
    keywords[nb::handle(PyTuple_GET_ITEM(names, i))] = nb::handle(args[count + i]);
  }
  const nb::tuple packed(positional);
  return IntoPython([&] { return PyType_Type.tp_call(type, packed.ptr(), keywords.ptr()); });
}

[[gnu::flatten]] PyObject* Construct(PyObject* type, PyObject* const* args, size_t flagged_count,
                                     PyObject* names) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  return ForPython([&] {
    const bool only_a_dict = count == 0 && names != nullptr && PyTuple_GET_SIZE(names) == 1 &&
                             IFRT_NAME("custom_options").is(PyTuple_GET_ITEM(names, 0)) &&
                             PyDict_CheckExact(args[0]) && PyDict_GET_SIZE(args[0]) <= max_entries;
    nb::object map = only_a_dict ? MergedIfPlain(args[0], {}) : nb::object();
    if (!map.is_valid()) return ConstructInPython(type, args, count, names);
    nb::object made = Struct<ExecuteOptions>::New(false);
    ExecuteOptions& options = Struct<ExecuteOptions>::Of(made) =
        Struct<ExecuteOptions>::Of(defaults);
    options.custom_options = std::move(map);
    return made;
  });
}

}  // namespace

nb::handle DefaultOptions() { return defaults; }

bool AsksForNothing(const ExecuteOptions& options) {
  // This names every field, so a new one does not compile until it is dealt with here.
  const auto& [launch_id, kept, fill_status, stream, custom_options] = options;
  const ExecuteOptions& usual = Struct<ExecuteOptions>::Of(defaults);
  return fill_status.is(usual.fill_status) && stream.is(usual.execution_stream_id) &&
         kept.is_valid() && PyFrozenSet_CheckExact(kept.ptr()) && PySet_GET_SIZE(kept.ptr()) == 0;
}

nb::object MergedIfPlain(nb::handle base, nb::handle overrides) {
  nb::object map = Checked(
      PyDict_Type.tp_new(reinterpret_cast<PyTypeObject*>(map_type.ptr()), nullptr, nullptr));
  Checked(PyDict_Update(map.ptr(), base.ptr()));
  if (overrides.is_valid()) Checked(PyDict_Update(map.ptr(), overrides.ptr()));
  if (!IsPlain(map.ptr())) return {};
  PyObject_GC_UnTrack(map.ptr());  // it holds only strings and numbers, so it is in no cycle
  return map;
}

void DefineOptions(nb::module_& module) {
  Struct<ExecuteOptions>::Define(module, "ExecuteOptions", {}, true, Construct);
  module.def("use_options",
             [](nb::object options, nb::object type, Py_ssize_t entries, Py_ssize_t bytes) {
               defaults = options.release(), map_type = type.release();
               max_entries = entries, max_bytes = bytes;
             });
}

}  // namespace ifrt
