// A method that tries a fast function first. A wrapper in Python would cost a frame, which jaxlib
// then copies into the traceback that it keeps for each execution.
#include "runtime.h"

namespace ifrt {
namespace {

struct Method {
  PyObject_HEAD vectorcallfunc call;
  FastFunction fast;
  PyObject* general;
  PyObject* dict;
};

PyObject* Invoke(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  const Method& method = *reinterpret_cast<Method*>(self);
  PyObject* result = ForPython(
      [&] { return method.fast(args, PyVectorcall_NARGS(flagged_count), keywords); }, nullptr);
  if (result != nullptr || PyErr_Occurred()) return result;
  return PyObject_Vectorcall(method.general, args, flagged_count, keywords);
}

PyObject* Bind(PyObject* method, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(method, instance) : Py_NewRef(method);
}

PyTypeObject* MethodType() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Method, dict), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(Bind)},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {"ifrt_py._native.Method", sizeof(Method), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  static const nb::handle type = Checked(PyType_FromSpec(&spec)).release();
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}

}  // namespace

nb::object FastMethod(nb::handle general, FastFunction fast) {
  nb::object made = Checked(PyType_GenericAlloc(MethodType(), 0));
  auto* method = reinterpret_cast<Method*>(made.ptr());
  method->call = Invoke;
  method->fast = fast;
  method->general = general.inc_ref().ptr();
  return made;
}

}  // namespace ifrt
