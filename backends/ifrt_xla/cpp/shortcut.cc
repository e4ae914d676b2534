// `Executable.shortcut` for XLA. shortcut.py sets it up, and hands it jaxlib's functions.
#include "run.h"

namespace ifrt {
namespace {

// One argument. A small NumPy array goes through a staging buffer: a device array whose memory we
// can write, which saves making one for each call. It is `lent` until its execution is known to
// have ended, and a call that finds none `idle` makes another.
struct Input {
  IFRT_FIELDS(placement, known, layout, shape, dtype, can_stage, idle, lent);

  [[gnu::noinline]] bool Fits(nb::handle host) const {
    const nb::object given = nb::getattr(host, IFRT_NAME("dtype"));
    return (given.is(dtype) || given.equal(dtype)) &&
           nb::getattr(host, IFRT_NAME("shape")).equal(shape);
  }

  // A device array with the values of `host`, or an empty object if it cannot be staged.
  [[gnu::noinline]] nb::object Stage(nb::handle host) {
    if (can_stage.ptr() != Py_True) return {};
    nb::object buffer =
        IsNone(idle) ? CallMethod(placement, IFRT_NAME("staging_buffer")) : std::move(idle);
    if (buffer.is_none()) return can_stage.reset(), nb::object();
    PyObject** parts = PySequence_Fast_ITEMS(buffer.ptr());  // the array, its address and its size
    Py_buffer view;
    if (PyObject_GetBuffer(host.ptr(), &view, PyBUF_ND) != 0) {  // it is not in C order
      PyErr_Clear();
      return idle = std::move(buffer), nb::object();
    }
    const bool whole = view.len == AsInt(parts[2]);
    if (whole) std::memcpy(PyLong_AsVoidPtr(parts[1]), view.buf, view.len);
    PyBuffer_Release(&view);
    nb::object array = whole ? nb::borrow(parts[0]) : nb::object();
    lent = std::move(buffer);
    return array;
  }

  bool HasLent(nb::handle array) const {
    return !IsNone(lent) && array.is(PyTuple_GET_ITEM(lent.ptr(), 0));
  }
};

// A `backend.Completion`. Most are never waited for, so the token stays in jaxlib's results.
struct Completion {
  IFRT_FIELDS(results, consume_token, token);

  nb::object Wait(PyObject* const*, Py_ssize_t) {
    if (IsNone(token)) token = Call(consume_token, results);
    return CallMethod(token, IFRT_NAME("block_until_ready"));
  }
};

struct Shortcut {
  IFRT_FIELDS(bound, inputs, handlers, ordinals, code, probed_code, general_run, times_in_python,
              copy, host_type, array_type, get_aval, get_sharding, get_layout, is_deleted, is_ready,
              is_profiling, collect_garbage, execute, consume_outputs, consume_token, swap_options,
              set_options);

  // Gives all the inputs on the device, bound ones first, or None if one needs a closer look.
  [[gnu::flatten]] nb::object Admit(PyObject* const* call, Py_ssize_t count) {
    const Py_ssize_t size = PyTuple_GET_SIZE(inputs.ptr());
    if (count != 2 || !PyTuple_CheckExact(call[0]) || PyTuple_GET_SIZE(call[0]) != size) return {};
    PyObject** args = PySequence_Fast_ITEMS(call[0]);
    const Py_ssize_t skipped = PyTuple_GET_SIZE(bound.ptr());
    bool is_complete = skipped == 0;
    for (Py_ssize_t i = 0; i < size; ++i) {
      const bool on_host = host_type.is(nb::handle(args[i]).type());
      if (!(on_host ? At(i).Fits(args[i]) : Holds(At(i), args[i]))) return {};
      is_complete = is_complete && !on_host;
    }
    if (is_complete) return nb::borrow(call[0]);

    nb::object all = Checked(PyTuple_New(skipped + size));
    PyObject** items = PySequence_Fast_ITEMS(all.ptr());
    for (Py_ssize_t i = 0; i < skipped; ++i) items[i] = Py_NewRef(PyTuple_GET_ITEM(bound.ptr(), i));
    for (Py_ssize_t i = 0; i < size; ++i) {
      nb::object array =
          host_type.is(nb::handle(args[i]).type()) ? At(i).Stage(args[i]) : nb::borrow(args[i]);
      if (!array.is_valid()) array = Call(copy, At(i).placement, args[i]);
      items[skipped + i] = array.release().ptr();
    }
    return all;
  }

  // `XlaCode.start`. The Python code takes over if there is a profiler or a timer to tell.
  [[gnu::flatten]] nb::object Launch(PyObject* const* call, Py_ssize_t count) {
    if (count != 2 || !PyTuple_CheckExact(call[0]))
      throw std::logic_error("run takes what admit gave");
    const nb::handle admitted = call[0], launch = call[1];
    const bool observed = IFRT_ATTRIBUTE("observed").Of(launch).ptr() == Py_True;
    if (Call(is_profiling).ptr() != Py_False || (observed && times_in_python.ptr() == Py_True)) {
      return Call(general_run, admitted, launch);
    }
    const nb::handle probed = PyList_GET_ITEM(probed_code.ptr(), 0);
    const bool timed = observed && !probed.is_none();
    const nb::object loaded = timed ? nb::borrow(probed) : code;
    static unsigned calls = 0;
    if (++calls % kCallsPerCollection == 0) Call(collect_garbage);

    // As `run_id.of_launch`.
    nb::object run_id = IFRT_ATTRIBUTE("id").Of(launch);
    const int64_t id = AsInt(run_id), number = id <= INT32_MAX ? id : (id - 1) % INT32_MAX + 1;
    if (number != id) run_id = Int(number);
    const nb::object probe = timed ? Run::New(number, ordinals, Py_None) : nb::object();
    if (timed) IFRT_ATTRIBUTE("probe").Set(launch, probe);

    nb::object results = swap_options.is_none()
                             ? Call(execute, loaded, admitted, Py_True, run_id)
                             : ExecuteWithOptions(loaded, admitted, run_id, launch);
    nb::object outputs = Call(consume_outputs, results, handlers);
    const bool ended = timed && Run::Of(probe).RanInsideItsCall();
    if (!ended) {
      nb::object completion = Struct<Completion>::New(false);
      Struct<Completion>::Of(completion) = {std::move(results), consume_token};
      IFRT_ATTRIBUTE("completion").Set(launch, std::move(completion));
    }
    TakeBackStagingBuffers(admitted, outputs, ended);
    return outputs;
  }

 private:
  static constexpr unsigned kCallsPerCollection = 16;

  // `jaxlib_api.execute`, on the default stream.
  [[gnu::noinline]] nb::object ExecuteWithOptions(nb::handle loaded, nb::handle inputs,
                                                  nb::handle run_id, nb::handle launch) const {
    const nb::object options = IFRT_ATTRIBUTE("custom_options").Of(launch);
    const nb::object outer =
        Call(swap_options, PyDict_GET_SIZE(options.ptr()) > 0 ? options.ptr() : Py_None);
    nb::object results;
    try {
      results = Call(execute, loaded, inputs, Py_True, run_id);
    } catch (nb::python_error&) {
      Call(set_options, outer);
      throw;
    }
    Call(set_options, outer);
    return results;
  }

  Input& At(Py_ssize_t index) const {
    return Struct<Input>::Of(PyTuple_GET_ITEM(inputs.ptr(), index));
  }

  // `Placement.holds`, which is called only for an array that it does not know by identity.
  bool Holds(const Input& input, nb::handle value) const {
    if (!value.type().is(array_type)) return false;
    const nb::object aval = Call(get_aval, value), sharding = Call(get_sharding, value);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(input.known.ptr()); ++i) {
      PyObject* pair = PyList_GET_ITEM(input.known.ptr(), i);
      if (!aval.is(PyTuple_GET_ITEM(pair, 0)) || !sharding.is(PyTuple_GET_ITEM(pair, 1))) continue;
      return Call(is_deleted, value).ptr() == Py_False &&
             (input.layout.is_none() || Call(get_layout, value).equal(input.layout));
    }
    return CallMethod(input.placement, IFRT_NAME("holds"), value).ptr() == Py_True;
  }

  void TakeBackStagingBuffers(nb::handle admitted, nb::handle outputs, bool ended) const {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(inputs.ptr()); ++i) {
      Input& input = At(i);
      const nb::handle array = PyTuple_GET_ITEM(admitted.ptr(), PyTuple_GET_SIZE(bound.ptr()) + i);
      if (!input.HasLent(array)) continue;
      ended = ended || Call(is_ready, PyList_GET_ITEM(outputs.ptr(), 0)).ptr() == Py_True;
      if (!ended) return;
      if (input.HasLent(array)) input.idle = std::move(input.lent);  // another thread may have run
    }
  }
};

}  // namespace

void DefineShortcuts(nb::module_& module) {
  using Type = Struct<Shortcut>;
  Struct<Input>::Define(module, "Input");
  Struct<Completion>::Define(module, "Completion",
                             {Struct<Completion>::Method<&Completion::Wait>("block_until_ready")});
  Type::Define(module, "Shortcut",
               {Type::Method<&Shortcut::Admit>("admit"), Type::Method<&Shortcut::Launch>("run")});
}

}  // namespace ifrt
