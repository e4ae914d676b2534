// The types and functions that the files of the runtime's extension share.
#pragma once

#include "clock.h"
#include "objects.h"

namespace ifrt {

// Each of these gets its methods from the Python class of its name, through `native.struct`.

struct ExecuteOptions {
  IFRT_FIELDS(launch_id, non_donatable_input_indices, fill_status, execution_stream_id,
              custom_options);
};

struct Execution {
  IFRT_FIELDS(id, options, custom_options, observed, stage, info, settings, batch, inbox,
              called_ns, dispatched_ns, started_ns, finished_ns, completion, probe, finishes_itself,
              error, timing, counters, kept, lane, latch, request, stop, cancellation, steps,
              input_shapes, started_on);
};

struct ExecuteResult {
  IFRT_FIELDS(outputs, status, _execution);
};

struct ExecutionRecord {
  IFRT_FIELDS(id, execution_id, executable, launch_id, custom_options, start_ns, dispatch_ns,
              queue_ns, run_ns, counters, error, estimated, batch_size, shared_ns, device_times,
              process_index, request_id, devices, first_run, outcome, input_shapes, held_ns);
};

// method.cc. A fast function takes `self` first, and gives an empty object if it has done nothing.
using FastFunction = nb::object (*)(PyObject* const* args, Py_ssize_t count, PyObject* keywords);
nb::object FastMethod(nb::handle general, FastFunction fast);

// options.cc
nb::handle DefaultOptions();
bool AsksForNothing(const ExecuteOptions& options);
// `base | overrides` as `CustomOptions`, or empty if the Python code has to look at it.
nb::object MergedIfPlain(nb::handle base, nb::handle overrides);
void DefineOptions(nb::module_& module);

// records.cc. Records an execution that has finished inside its call. False if Python has to.
bool RecordIfPlain(nb::handle plain_records, const Execution& execution);
void DefineRecords(nb::module_& module);

// dispatch.cc
void DefineDispatch(nb::module_& module);

}  // namespace ifrt
