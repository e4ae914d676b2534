// `accounting.records_of`, for one request that succeeded on one device.
#include <algorithm>

#include "runtime.h"

namespace ifrt {
namespace {

// Each inbox has one. `ready` takes at most `limit` records; `offset` leads to the Unix epoch.
struct PlainRecords {
  IFRT_FIELDS(ready, limit, offset, no_counters, ok);

  // `make(execution, timing)` gives the record, or None.
  nb::object MakeFromPython(PyObject* const* args, Py_ssize_t count) {
    if (count != 2) throw std::logic_error("make takes 2 arguments");
    return Make(Struct<Execution>::Of(args[0]), args[1]);
  }

  // `timing` is a `Timing`, or the first four of its fields.
  nb::object Make(const Execution& execution, nb::handle timing) const {
    if (!PyTuple_Check(timing.ptr()) || PyTuple_GET_SIZE(timing.ptr()) < 4) return {};
    PyObject** parts = PySequence_Fast_ITEMS(timing.ptr());
    if (!PyLong_CheckExact(parts[0]) || !PyLong_CheckExact(parts[1]) || parts[2] != Py_None ||
        !PyTuple_CheckExact(parts[3]) || PyTuple_GET_SIZE(parts[3]) != 0) {
      return {};
    }
    const bool is_estimate = PyTuple_GET_SIZE(timing.ptr()) > 4 && parts[4] != Py_False;
    return Make(execution, AsInt(parts[0]), AsInt(parts[1]), is_estimate);
  }

  nb::object Make(const Execution& execution, int64_t start, int64_t end, bool is_estimate) const {
    if (!IsNone(execution.batch) || !IsNone(execution.counters) || !IsNone(execution.error)) {
      return {};
    }
    const int64_t called = AsInt(execution.called_ns), dispatched = AsInt(execution.dispatched_ns);
    if (start < called || end < start || end > AsInt(execution.finished_ns)) return {};

    // The collector need not see it: it is in no cycle, and a ledger holds very many.
    nb::object record = Struct<ExecutionRecord>::New(false);
    // This names every field, so a new one does not compile until it is dealt with here.
    auto& [id, execution_id, executable, launch_id, custom_options, start_ns, dispatch_ns, queue_ns,
           run_ns, counters, error, estimated, batch_size, shared_ns, device_times, process_index,
           request_id, devices, first_run, outcome, input_shapes, held_ns] =
        Struct<ExecutionRecord>::Of(record);
    id = execution_id = execution.id;
    executable = IFRT_ATTRIBUTE("name").Of(execution.info);
    launch_id = IFRT_ATTRIBUTE("launch_id").Of(execution.options);
    custom_options = execution.custom_options;
    start_ns = Int(called + AsInt(offset));
    dispatch_ns = Int(std::min(dispatched, start) - called);
    queue_ns = Int(std::max<int64_t>(start - dispatched, 0));
    run_ns = Int(end - start);
    counters = no_counters;
    error = nb::none();
    estimated = nb::bool_(is_estimate);
    batch_size = Int(1);
    shared_ns = Int(0);
    device_times = nb::tuple();
    process_index = IFRT_ATTRIBUTE("process_index").Of(execution.info);
    request_id =
        IsNone(execution.request) ? nb::none() : IFRT_ATTRIBUTE("request_id").Of(execution.request);
    devices = IFRT_ATTRIBUTE("devices").Of(execution.info);
    first_run = nb::bool_(IFRT_ATTRIBUTE("first_id").Of(execution.info).is(execution.id));
    outcome = ok;
    input_shapes = execution.input_shapes;
    held_ns = Int(0);
    return record;
  }
};

}  // namespace

[[gnu::flatten]] bool RecordIfPlain(nb::handle plain_records, const Execution& execution) {
  const PlainRecords& records = Struct<PlainRecords>::Of(plain_records);
  if (PyList_GET_SIZE(records.ready.ptr()) >= AsInt(records.limit)) return false;
  nb::object record;
  if (!IsNone(execution.timing)) {
    record = records.Make(execution, execution.timing);
  } else if (IsNone(execution.probe) && !IsNone(execution.started_ns)) {
    record = records.Make(execution, AsInt(execution.started_ns), AsInt(execution.finished_ns),
                          /*is_estimate=*/!IsNone(execution.completion));
  }
  if (record.is_valid()) Checked(PyList_Append(records.ready.ptr(), record.ptr()));
  return record.is_valid();
}

void DefineRecords(nb::module_& module) {
  using Type = Struct<PlainRecords>;
  Type::Define(module, "PlainRecords", {Type::Method<&PlainRecords::MakeFromPython>("make")});
  Struct<ExecutionRecord>::Define(module, "ExecutionRecord", {}, true);
}

}  // namespace ifrt
