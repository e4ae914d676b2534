// Python objects as C++ structs, and calls into Python. Both extensions use this, under the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <structmember.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace ifrt {

namespace nb = nanobind;

// A call into XLA empties the processor's caches, so each jump of ours is dear. The common case is
// therefore inlined whole, by `flatten`, and the rare ones are kept out of its way, by `noinline`.
[[noreturn, gnu::cold, gnu::noinline]] inline void RaisePythonError() { throw nb::python_error(); }

inline nb::object Checked(PyObject* result) {
  if (result == nullptr) RaisePythonError();
  return nb::steal(result);
}

// For the functions that give -1 on failure, and else a truth value.
inline bool Checked(int status) {
  if (status < 0) RaisePythonError();
  return status != 0;
}

// A field that was never set reads as None in Python.
inline bool IsNone(nb::handle value) { return !value.is_valid() || value.is_none(); }

inline nb::object Int(int64_t value) { return Checked(PyLong_FromLongLong(value)); }

inline int64_t AsInt(nb::handle number) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow != 0) PyErr_SetString(PyExc_OverflowError, "an int does not fit in 64 bits");
  if (value == -1 && PyErr_Occurred()) RaisePythonError();
  return value;
}

// A name, made into a Python string once.
#define IFRT_NAME(text)                                       \
  [] {                                                        \
    static PyObject* name = PyUnicode_InternFromString(text); \
    return nanobind::handle(name);                            \
  }()

inline PyObject*& PointerAt(nb::handle owner, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner.ptr()) + offset);
}

// `getattr` and `setattr` for one place in the code. Where the attribute is a slot, it remembers
// what the slot's descriptor says, as the interpreter does.
class Attribute {
 public:
  constexpr explicit Attribute(const char* name) : name_(name) {}

  nb::object Of(nb::handle owner) {
    PyObject* value = IsSlot(owner) ? PointerAt(owner, offset_) : nullptr;
    return value ? nb::borrow(value) : Checked(PyObject_GetAttrString(owner.ptr(), name_));
  }

  void Set(nb::handle owner, nb::object value) {
    if (!IsSlot(owner))
      return void(Checked(PyObject_SetAttrString(owner.ptr(), name_, value.ptr())));
    Py_XSETREF(PointerAt(owner, offset_), value.release().ptr());
  }

 private:
  bool IsSlot(nb::handle owner) {
    if (!owner.type().is(type_)) Look(owner.type());
    return offset_ != 0;
  }

  [[gnu::cold, gnu::noinline]] void Look(nb::handle type) {
    const nb::object found = nb::getattr(type, name_, nb::none());
    const bool is_member = Py_IS_TYPE(found.ptr(), &PyMemberDescr_Type);
    const PyMemberDef* member =
        is_member ? reinterpret_cast<PyMemberDescrObject*>(found.ptr())->d_member : nullptr;
    offset_ =
        member && (member->type == T_OBJECT || member->type == T_OBJECT_EX) ? member->offset : 0;
    Py_XSETREF(type_, Py_NewRef(type.ptr()));
  }

  const char* name_;
  PyObject* type_ = nullptr;
  Py_ssize_t offset_ = 0;
};
#define IFRT_ATTRIBUTE(text)          \
  []() -> Attribute& {                \
    static Attribute attribute(text); \
    return attribute;                 \
  }()

// Makes a call that may run Python code. At exit, Python before 3.14 ends a daemon thread in there
// by unwinding it, which would run our destructors without the GIL. It sleeps here instead.
template <typename Enter>
nb::object IntoPython(Enter&& enter) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) pause();
    }
  } guard;
  PyObject* result = enter();
  guard.returned = true;
  return Checked(result);
}

template <typename... Args>
nb::object Call(nb::handle function, const Args&... args) {
  PyObject* stack[] = {nullptr, nb::handle(args).ptr()...};
  const size_t count = sizeof...(args) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  const PyTypeObject* type = Py_TYPE(function.ptr());
  auto call =
      type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL
          ? reinterpret_cast<vectorcallfunc>(PointerAt(function, type->tp_vectorcall_offset))
          : nullptr;
  return IntoPython([&] {
    return (call ? call : PyObject_Vectorcall)(function.ptr(), stack + 1, count, nullptr);
  });
}

template <typename... Args>
nb::object CallMethod(nb::handle owner, nb::handle name, const Args&... args) {
  PyObject* stack[] = {owner.ptr(), nb::handle(args).ptr()...};
  return IntoPython(
      [&] { return PyObject_VectorcallMethod(name.ptr(), stack, std::size(stack), nullptr); });
}

// Runs `body` for the interpreter, which expects a null pointer where we throw.
template <typename Body>
PyObject* ForPython(Body&& body, PyObject* if_empty = Py_None) {
  try {
    nb::object result = body();
    return result.is_valid() ? result.release().ptr() : Py_XNewRef(if_empty);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
  return nullptr;
}

// Declares all the fields of a struct, each of which Python sees as an attribute.
#define IFRT_FIELDS(...)        \
  nanobind::object __VA_ARGS__; \
  static constexpr const char* kFields = #__VA_ARGS__

// The Python type for a struct of `IFRT_FIELDS`. nanobind's classes cost a table entry each.
template <typename Fields>
class Struct {
 public:
  static bool Is(nb::handle object) { return Py_IS_TYPE(object.ptr(), type_); }

  static Fields& Of(nb::handle object) {
    if (!Is(object)) PyErr_BadArgument(), RaisePythonError();
    return *reinterpret_cast<Fields*>(Begin(object.ptr()));
  }

  // An instance with no field set. The collector has to see it only if it can join a cycle.
  static nb::object New(bool can_join_cycle) {
    nb::object made = Checked(spare_count_ > 0 ? PyObject_Init(spares_[--spare_count_], type_)
                                               : PyObject_GC_New(PyObject, type_));
    new (Begin(made.ptr())) Fields();
    if (can_join_cycle) PyObject_GC_Track(made.ptr());
    return made;
  }

  template <nb::object (Fields::*method)(PyObject* const* args, Py_ssize_t count)>
  static PyMethodDef Method(const char* name) {
    _PyCFunctionFast call = [](PyObject* self, PyObject* const* args, Py_ssize_t count) {
      return ForPython(
          [&] { return (reinterpret_cast<Fields*>(Begin(self))->*method)(args, count); });
    };
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL,
            nullptr};
  }

  template <nb::object (Fields::*method)(PyObject* const*, Py_ssize_t, PyObject* keywords)>
  static PyMethodDef MethodWithKeywords(const char* name) {
    _PyCFunctionFastWithKeywords call = [](PyObject* self, PyObject* const* args, Py_ssize_t count,
                                           PyObject* keywords) {
      return ForPython(
          [&] { return (reinterpret_cast<Fields*>(Begin(self))->*method)(args, count, keywords); });
    };
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
            METH_FASTCALL | METH_KEYWORDS, nullptr};
  }

  // Python keeps pointers into the names and tables, so they are never freed.
  // A value has all its fields set, which lets the interpreter read them faster.
  static void Define(nb::module_& module, const char* name, std::vector<PyMethodDef> methods = {},
                     bool is_value = false, vectorcallfunc construct = nullptr) {
    auto& members = *new std::vector<PyMemberDef>;
    nb::list names;
    for (char* field = strtok(strdup(Fields::kFields), ", "); field;
         field = strtok(nullptr, ", ")) {
      const Py_ssize_t offset = sizeof(PyObject) + members.size() * sizeof(PyObject*);
      members.push_back({field, is_value ? T_OBJECT_EX : T_OBJECT, offset, 0, nullptr});
      names.append(field);
    }
    if (members.size() != kCount) throw std::logic_error("a field is outside IFRT_FIELDS");
    members.push_back({});
    methods.push_back({});
    PyType_Slot slots[] = {{Py_tp_members, members.data()},
                           {Py_tp_methods, (new auto(methods))->data()},
                           {Py_tp_traverse, reinterpret_cast<void*>(Traverse)},
                           {Py_tp_clear, reinterpret_cast<void*>(Clear)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(Free)},
                           {}};
    const std::string qualified = std::string(PyModule_GetName(module.ptr())) + "." + name;
    const unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC;
    PyType_Spec spec = {strdup(qualified.c_str()), sizeof(PyObject) + sizeof(Fields), 0, flags,
                        slots};
    nb::handle type = Checked(PyType_FromSpec(&spec)).release();
    type.attr("_fields") = nb::tuple(names);
    module.attr(name) = type;
    type_ = reinterpret_cast<PyTypeObject*>(type.ptr());
    type_->tp_vectorcall = construct;  // a spec has no place for this before Python 3.14
  }

 private:
  static constexpr size_t kCount = sizeof(Fields) / sizeof(PyObject*);

#ifdef __SANITIZE_ADDRESS__
  static constexpr int kMostSpares = 0;  // reuse would hide a use after free
#else
  static constexpr int kMostSpares = 16;
#endif

  static PyObject** Begin(PyObject* self) { return reinterpret_cast<PyObject**>(self + 1); }

  static int Traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    for (size_t i = 0; i < kCount; ++i) Py_VISIT(Begin(self)[i]);
    return 0;
  }

  static int Clear(PyObject* self) {
    for (size_t i = 0; i < kCount; ++i) Py_CLEAR(Begin(self)[i]);
    return 0;
  }

  static void Free(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Clear(self);
    if (type == type_ && spare_count_ < kMostSpares) {
      spares_[spare_count_++] = self;
    } else {
      type->tp_free(self);
    }
    Py_DECREF(type);
  }

  static inline PyTypeObject* type_ = nullptr;
  static inline PyObject* spares_[kMostSpares + 1];  // the memory of dead instances, for the next
  static inline int spare_count_ = 0;
};

}  // namespace ifrt
