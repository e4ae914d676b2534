// The fast path: `Launcher.launch` for calls with default options. fast_path.py sets it up.
//
// Before the commit it may give None, having changed nothing, and the Python code makes the call.
// After the commit it never does: whatever is raised then is the execution's own failure.
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime.h"

namespace ifrt {
namespace {

enum Stage { kAdmitting, kCommitted, kLaunched, kFinished };

// From fast_path.py, for the life of the process.
nb::handle stages[4], ambient, current_request, with_ambient, ids, host_type, to_array;
Py_ssize_t max_lanes = 0;

bool is_forked = false;

void Enter(Stage stage, Execution& execution) { execution.stage = nb::borrow(stages[stage]); }

// Has `ClientState.stop_calls` wait for a call, as `ClientState.call` does.
class CallInProgress {
 public:
  using Entry = std::pair<PyObject*, unsigned long>;  // a client and a thread
  static inline auto& all = *new std::vector<Entry>;  // never freed: daemon threads outlive main

  explicit CallInProgress(nb::handle client) : entry_(client.ptr(), PyThread_get_thread_ident()) {
    all.push_back(entry_);
  }
  ~CallInProgress() { all.erase(std::find(all.begin(), all.end(), entry_)); }

  // As `threading.get_ident`.
  nb::object Thread() const {
    static unsigned long last = 0;
    static PyObject* boxed = nullptr;
    if (last != entry_.second)
      Py_XSETREF(boxed, Checked(PyLong_FromUnsignedLong(entry_.second)).release().ptr());
    last = entry_.second;
    return nb::borrow(boxed);
  }

 private:
  Entry entry_;
};

// `Execution.poll`, where that finds a success. Only questions are asked here, so after an error
// the Python code can ask again and explain it.
[[gnu::noinline]] bool HasSucceeded(const Execution& execution, nb::handle outputs) {
  if (IsNone(execution.completion) || !IsNone(execution.kept) ||
      !PyList_CheckExact(outputs.ptr()) || PyList_GET_SIZE(outputs.ptr()) == 0) {
    return false;
  }
  const nb::object first = nb::borrow(PyList_GET_ITEM(outputs.ptr(), 0));
  try {
    if (CallMethod(first, IFRT_NAME("is_deleted")).ptr() != Py_False) return false;
    if (CallMethod(first, IFRT_NAME("is_ready")).ptr() != Py_True) return false;
    CallMethod(nb::object(execution.completion), IFRT_NAME("block_until_ready"));
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_Exception)) return false;
    throw;
  }
  return true;
}

struct FastPath {
  IFRT_FIELDS(admit, run, launcher, info, lanes, client, settings, scalars, donatable, bound_ids,
              is_flat, unflatten, input_shapes, reads_options);

  // Gives an `ExecuteResult`. With a `batch`, its `custom` options are those of the call.
  [[gnu::flatten]] nb::object Execute(nb::handle args, nb::handle options, nb::object custom = {},
                                      nb::handle batch = {}) {
    // Admit.
    if (options.is_none()) options = DefaultOptions();
    if (!Struct<ExecuteOptions>::Is(options) ||
        !AsksForNothing(Struct<ExecuteOptions>::Of(options)) ||
        !(PyList_CheckExact(args.ptr()) || PyTuple_CheckExact(args.ptr()))) {
      return {};
    }
    if (!custom.is_valid())
      custom = WithAmbient(Struct<ExecuteOptions>::Of(options).custom_options);
    const CallInProgress call(client);
    nb::object object = Struct<Execution>::New(true);
    Execution& execution = Struct<Execution>::Of(object);
    execution.settings = IFRT_ATTRIBUTE("values").Of(settings);
    if (reads_options.ptr() != Py_True && !HasDefaultSettings(custom)) return {};
    if (!IFRT_ATTRIBUTE("refusal").Of(client).is_none()) return {};
    execution.inbox = IFRT_ATTRIBUTE("inbox").Of(client);
    const bool observed = !execution.inbox.is_none();
    const nb::object hooks =
        observed ? IFRT_ATTRIBUTE("hooks").Of(execution.inbox) : nb::object();
    if (observed) execution.called_ns = Int(MonotonicNs());
    execution.id = Checked(Py_TYPE(ids.ptr())->tp_iternext(ids.ptr()));
    execution.options = nb::borrow(options);
    execution.custom_options = std::move(custom);
    execution.batch = nb::borrow(batch);
    execution.observed = nb::bool_(observed);
    execution.info = info;
    Enter(kAdmitting, execution);

    std::vector<nb::object> donated;
    nb::object admitted = nb::borrow(args);
    if (!IsNone(admit)) {  // otherwise the caller has checked them
      const nb::object own_args = OwnArguments(args);
      if (!own_args.is_valid()) return {};
      if (PyTuple_GET_SIZE(donatable.ptr()) > 0 && !FindDonated(own_args, donated)) return {};
      admitted = Call(admit, own_args, object);
      if (admitted.is_none()) return {};
      if (observed && input_shapes.is_none())
        execution.input_shapes = ShapesOf(own_args);
    }
    if (observed && !input_shapes.is_none()) execution.input_shapes = input_shapes;

    // Commit, and launch.
    nb::object result = Struct<ExecuteResult>::New(true);
    try {
      Enter(kCommitted, execution);
      if (IFRT_ATTRIBUTE("first_id").Of(info).is_none())
        IFRT_ATTRIBUTE("first_id").Set(info, execution.id);
      if (observed && IsNone(execution.batch)) JoinRequest(execution);
      if (observed && !IsNone(execution.batch)) TakeSteps(object);
      if (observed) Announce(object, execution, hooks);
      Struct<ExecuteResult>::Of(result).outputs = Launch(args, admitted, object, execution, call);
    } catch (nb::python_error& cause) {
      CallMethod(launcher, IFRT_NAME("abandon"), object, cause.value());
      throw;
    }
    for (const nb::object& array : donated) CallMethod(array, IFRT_NAME("delete"));
    Struct<ExecuteResult>::Of(result)._execution = std::move(object);
    return result;
  }

  nb::object ExecuteFor(PyObject* const* args, Py_ssize_t count) {
    if (count != 4) throw std::logic_error("takes args, options, custom_options and batch");
    return Execute(args[0], args[1], nb::borrow(args[2]), args[3]);
  }

  // `ForeignLauncher.call`, which gives only the outputs.
  nb::object LaunchForeign(PyObject* const* args, Py_ssize_t count) {
    if (count != 1) throw std::logic_error("takes the inputs");
    const nb::object result = Execute(args[0], Py_None);
    return result.is_valid() ? Struct<ExecuteResult>::Of(result).outputs : nb::object();
  }

 private:
  nb::object WithAmbient(const nb::object& own) const {
    PyObject* found = nullptr;
    PyContextVar_Get(ambient.ptr(), nullptr, &found);
    nb::object outer = Checked(found);
    if (IsNone(own)) return outer;
    if (PyDict_GET_SIZE(outer.ptr()) == 0) return own;
    nb::object merged = MergedIfPlain(outer, own);
    return merged.is_valid() ? merged : Call(with_ambient, own);
  }

  // Whether every backend option that is read per execution has its default.
  bool HasDefaultSettings(nb::handle custom) const {
    const nb::object overrides = IFRT_ATTRIBUTE("overrides").Of(settings);
    if (overrides.is_none()) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(overrides.ptr()); ++i) {
      if (Checked(PyDict_Contains(custom.ptr(), PyTuple_GET_ITEM(overrides.ptr(), i))))
        return false;
    }
    return true;
  }

  // A tuple, as other threads may change the caller's list while Python code runs. Numbers that
  // surely fit become NumPy arrays. Empty if the count is wrong.
  nb::object OwnArguments(nb::handle args) const {
    const Py_ssize_t count = PyTuple_GET_SIZE(scalars.ptr());
    nb::object own = Checked(PyTuple_New(count));
    if (Py_SIZE(args.ptr()) != count) return {};
    PyObject** items = PySequence_Fast_ITEMS(own.ptr());
    for (Py_ssize_t i = 0; i < count; ++i)
      items[i] = Py_NewRef(PySequence_Fast_GET_ITEM(args.ptr(), i));
    for (Py_ssize_t i = 0; i < count; ++i) {
      const nb::handle ranges = PyTuple_GET_ITEM(scalars.ptr(), i), number = items[i];
      PyObject* range =
          ranges.is_none() ? nullptr : PyDict_GetItem(ranges.ptr(), number.type().ptr());
      if (range == nullptr) continue;
      const nb::handle low = PyTuple_GET_ITEM(range, 1), high = PyTuple_GET_ITEM(range, 2);
      if (PyFloat_CheckExact(number.ptr())) {
        const double size = std::abs(PyFloat_AS_DOUBLE(number.ptr()));
        if (size > 0 && size < PyFloat_AS_DOUBLE(PyTuple_GET_ITEM(range, 3))) continue;
      }
      if (low.is_none() || (low <= number && number <= high)) {
        Py_SETREF(items[i], Call(to_array, number, PyTuple_GET_ITEM(range, 0)).release().ptr());
      }
    }
    return own;
  }

  // As `Arguments.donated`. False if a donated array is also another argument.
  [[gnu::noinline]] bool FindDonated(nb::handle args, std::vector<nb::object>& donated) const {
    PyObject** items = PySequence_Fast_ITEMS(args.ptr());
    std::vector<PyObject*> sorted(items, items + PyTuple_GET_SIZE(args.ptr()));
    std::sort(sorted.begin(), sorted.end());
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(donatable.ptr()); ++i) {
      const nb::handle value = items[AsInt(PyTuple_GET_ITEM(donatable.ptr(), i))];
      if (value.type().is(host_type)) continue;
      const auto [first, last] = std::equal_range(sorted.begin(), sorted.end(), value.ptr());
      const nb::object id = Checked(PyLong_FromVoidPtr(value.ptr()));
      if (last - first > 1 || Checked(PySet_Contains(bound_ids.ptr(), id.ptr()))) return false;
      donated.push_back(nb::borrow(value));
    }
    return true;
  }

  [[gnu::noinline]] nb::object ShapesOf(nb::handle args) const {
    return CallMethod(launcher, IFRT_NAME("shapes_of"), args);
  }

  [[gnu::noinline]] static void TakeSteps(nb::handle execution) {
    CallMethod(execution, IFRT_NAME("take_steps"));
  }

  // The rest of `Execution.commit`, for an observed call without a batch.
  void JoinRequest(Execution& execution) const {
    PyObject* found = nullptr;
    PyContextVar_Get(current_request.ptr(), nullptr, &found);
    const nb::object request = Checked(found);
    if (request.is_none()) return;
    execution.request = request;
    // As `Request.count_execution`.
    if (!IFRT_ATTRIBUTE("_latest_client").Of(request).is(client))
      CallMethod(request, IFRT_NAME("note_client_used"), client, IFRT_ATTRIBUTE("name").Of(info));
    Attribute& count = IFRT_ATTRIBUTE("executions");
    count.Set(request, Int(AsInt(count.Of(request)) + 1));
  }

  void Announce(nb::handle object, const Execution& execution, nb::handle hooks) const {
    if (PyTuple_GET_SIZE(hooks.ptr()) == 0) return;
    if (!IsNone(execution.batch))
      return void(CallMethod(launcher, IFRT_NAME("announce"), object, hooks));
    const nb::handle request = IsNone(execution.request) ? Py_None : execution.request.ptr();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(hooks.ptr()); ++i) {
      PyObject* pair = PyTuple_GET_ITEM(hooks.ptr(), i);
      try {
        Call(PyTuple_GET_ITEM(pair, 0), execution.id, execution.custom_options, request, object);
      } catch (nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        Call(PyTuple_GET_ITEM(pair, 1), error.value());
      }
    }
  }

  nb::object Launch(nb::handle args, nb::handle admitted, nb::handle object, Execution& execution,
                    const CallInProgress& call) const {
    nb::object outputs;
    try {
      outputs = Call(run, admitted, object);
      if (Track(object, execution, outputs, call)) return outputs;
    } catch (nb::python_error& cause) {
      if (outputs.is_valid() || !cause.matches(PyExc_Exception)) throw;
      outputs = CallMethod(launcher, IFRT_NAME("fail"), object, cause.value());
    }
    CallMethod(launcher, IFRT_NAME("track"), object, outputs, args);
    return outputs;
  }

  // `Launcher.track` for its commonest cases. False for the others.
  bool Track(nb::handle object, Execution& execution, nb::handle outputs,
             const CallInProgress& call) const {
    if (!IsNone(execution.finishes_itself)) return false;
    const bool observed = !execution.inbox.is_none();
    if (observed && IsNone(execution.probe) && IsNone(execution.dispatched_ns) &&
        HasSucceeded(execution, outputs)) {
      execution.started_ns = execution.called_ns;  // as in `timing.estimate`
    } else if (!IsNone(execution.completion)) {
      if (observed || !IsNone(execution.kept) || PyDict_GET_SIZE(lanes.ptr()) >= max_lanes)
        return false;
      Enter(kLaunched, execution);
      Checked(PyDict_SetItem(lanes.ptr(), call.Thread().ptr(), object.ptr()));
      return true;
    }
    // It succeeded inside the call. Nobody else has seen it yet, so there is nobody to wake.
    Enter(kFinished, execution);
    execution.kept.reset();
    if (!observed) return true;
    execution.finished_ns = execution.dispatched_ns = Int(MonotonicNs());
    try {
      if (!IsNone(execution.probe))
        execution.timing = CallMethod(execution.probe, IFRT_NAME("read"));
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;  // otherwise the recorder asks again, and logs it
    }
    if (!RecordIfPlain(IFRT_ATTRIBUTE("plain_records").Of(execution.inbox), execution))
      return false;
    execution.inbox.reset();
    return true;
  }
};

// Takes `options=` off a method's keywords. False if there is another.
bool TakeOptions(PyObject* const* values, PyObject* keywords, nb::handle& options) {
  if (keywords == nullptr) return true;
  options = values[0];
  return PyTuple_GET_SIZE(keywords) == 1 && IFRT_NAME("options").is(PyTuple_GET_ITEM(keywords, 0));
}

// `LoadedExecutable.execute`.
nb::object Execute(PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  nb::handle options = count == 3 ? args[2] : Py_None;
  if (count == 2 ? !TakeOptions(args + 2, keywords, options) : count != 3 || keywords) return {};
  const nb::object path = IFRT_ATTRIBUTE("_fast").Of(args[0]);
  return path.is_none() ? nb::object() : Struct<FastPath>::Of(path).Execute(args[1], options);
}

// `LoadedExecutable.__call__`.
nb::object CallWithPytrees(PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  nb::handle options = Py_None;
  if (count == 0 || !TakeOptions(args + count, keywords, options)) return {};
  const nb::object path = IFRT_ATTRIBUTE("_fast").Of(args[0]);
  if (path.is_none() || Struct<FastPath>::Of(path).is_flat.ptr() != Py_True) return {};
  const nb::object flat = Checked(PyTuple_New(count - 1));
  for (Py_ssize_t i = 1; i < count; ++i) PyTuple_SET_ITEM(flat.ptr(), i - 1, Py_NewRef(args[i]));
  const nb::object made = Struct<FastPath>::Of(path).Execute(flat, options);
  if (!made.is_valid()) return {};
  const ExecuteResult& result = Struct<ExecuteResult>::Of(made);
  if (!IsNone(Struct<Execution>::Of(result._execution).error)) CallMethod(made, IFRT_NAME("wait"));
  return Call(Struct<FastPath>::Of(path).unflatten, result.outputs);
}

// `ExecuteResult.wait()`, if it has succeeded.
[[gnu::flatten]] nb::object Wait(PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  if (count != 1 || keywords != nullptr || !Struct<ExecuteResult>::Is(args[0]) || is_forked)
    return {};
  const ExecuteResult result = Struct<ExecuteResult>::Of(args[0]);
  Execution& execution = Struct<Execution>::Of(result._execution);
  // A wait that has failed leaves a latch, and the request may then need a new outcome.
  if (!IsNone(execution.latch) && !(IsNone(execution.request) && IsNone(execution.steps)))
    return {};
  auto is_unwatched = [&] {
    return IsNone(execution.latch) && !execution.stage.is(stages[kFinished]);
  };
  if (is_unwatched() && HasSucceeded(execution, result.outputs)) {
    // The GIL must not be released between this look and the change, as we take no lock.
    nb::object now = Int(MonotonicNs());
    if (is_unwatched()) execution.finished_ns = std::move(now), Enter(kFinished, execution);
  }
  return execution.stage.is(stages[kFinished]) && IsNone(execution.error) ? result.outputs
                                                                          : nb::object();
}

}  // namespace

void DefineDispatch(nb::module_& module) {
  Struct<Execution>::Define(module, "Execution");
  Struct<ExecuteResult>::Define(module, "ExecuteResult");
  Struct<FastPath>::Define(module, "FastPath",
                           {Struct<FastPath>::Method<&FastPath::ExecuteFor>("execute_for"),
                            Struct<FastPath>::Method<&FastPath::LaunchForeign>("launch")});
  module.def("use_runtime", [](nb::kwargs given) {
    auto keep = [&](const char* name) { return nb::object(given[name]).release(); };
    for (int stage : {kAdmitting, kCommitted, kLaunched, kFinished})
      stages[stage] = keep("stages")[stage].ptr();
    ambient = keep("ambient"), with_ambient = keep("with_ambient"), ids = keep("ids");
    current_request = keep("current_request");
    host_type = keep("host_type"), to_array = keep("to_array"),
    max_lanes = AsInt(keep("max_lanes"));
  });
  module.def("fast", [](nb::handle general, nb::str name) {
    const std::map<std::string, FastFunction> all = {
        {"execute", Execute}, {"__call__", CallWithPytrees}, {"wait", Wait}};
    return FastMethod(general, all.at(name.c_str()));
  });
  module.def("calling_threads", [](nb::handle client) {
    nb::list threads;
    for (const auto& [owner, thread] : std::vector(CallInProgress::all)) {
      if (client.is(owner)) threads.append(thread);
    }
    return threads;
  });
  // Only the Python code can tell which executions a child has inherited.
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
}

}  // namespace ifrt
