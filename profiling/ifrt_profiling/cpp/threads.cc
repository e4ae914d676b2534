// What the watcher of host time reads of other threads. collect/host/ gives it meaning.
//
// Nothing here lets go of the GIL. Beside a busy thread, each release would cost the watcher 5 ms.
#include <dirent.h>
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <unordered_map>
#include <utility>

#include "clock.h"

namespace nb = nanobind;

namespace {

constexpr int64_t kShortestPauseNs = 500'000;
constexpr size_t kMaxPauses = 1024, kMaxFrames = 512, kMaxKnownThreads = 16'384;

// Python 3.11 may collect whenever an object is made. A finalizer could then let another thread
// run, and that could end the very thread or frame that is being read.
class NoCollection {
 public:
  ~NoCollection() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const int was_enabled_ = PyGC_Disable();
};

PyThreadState* FirstThread() { return PyInterpreterState_ThreadHead(PyInterpreterState_Get()); }

// How long a thread has had a core, or 0 if that is not known.
int64_t CpuNs([[maybe_unused]] unsigned long native_id) {
#ifdef __linux__
  // Linux's number for that clock. Unlike `pthread_getcpuclockid`, it is safe once the thread ends.
  timespec used;
  if (native_id != 0 && clock_gettime(static_cast<clockid_t>(~native_id << 3 | 6), &used) == 0)
    return int64_t{used.tv_sec} * 1'000'000'000 + used.tv_nsec;
#endif
  return 0;
}

// For each Python thread: its ident, its native id, and the `contextvars.Context` that it is in or
// None. Python code cannot ask for another thread's context.
nb::list PythonThreads() {
  const NoCollection no_collection;
  nb::list found;
  for (PyThreadState* state = FirstThread(); state; state = PyThreadState_Next(state)) {
    const nb::handle context = state->context ? state->context : Py_None;
    found.append(nb::make_tuple(state->thread_id, state->native_thread_id, context));
  }
  return found;
}

// A frame's file, function and line, and none of its values.
nb::tuple PlaceOf(nb::handle object) {
  auto* frame = reinterpret_cast<PyFrameObject*>(object.ptr());
  PyCodeObject* code = PyFrame_GetCode(frame);
  const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(code));
  return nb::make_tuple(nb::handle(code->co_filename), nb::handle(code->co_qualname),
                        PyFrame_GetLineNumber(frame));
}

// The places of a thread's frames, the innermost first.
nb::list StackOfThread(unsigned long ident) {
  const NoCollection no_collection;
  auto own = [](PyFrameObject* frame) { return nb::steal(reinterpret_cast<PyObject*>(frame)); };
  nb::list found;
  PyThreadState* state = FirstThread();
  while (state && state->thread_id != ident) state = PyThreadState_Next(state);
  for (nb::object frame = own(state ? PyThreadState_GetFrame(state) : nullptr);
       frame.is_valid() && found.size() < kMaxFrames;
       frame = own(PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr())))) {
    found.append(PlaceOf(frame));
  }
  return found;
}

// The same for a suspended coroutine and for those that it awaits.
nb::list StackOfCoroutine(nb::object coroutine) {
  const NoCollection no_collection;
  nb::list found;
  while (found.size() < kMaxFrames) {
    const bool is_native = PyCoro_CheckExact(coroutine.ptr());
    if (!is_native && !PyGen_CheckExact(coroutine.ptr())) break;
    const nb::object frame = coroutine.attr(is_native ? "cr_frame" : "gi_frame");
    if (frame.is_none()) break;
    found.insert(0, PlaceOf(frame));
    coroutine = coroutine.attr(is_native ? "cr_await" : "gi_yieldfrom");
  }
  return found;
}

struct Schedule {
  int64_t cpu_ns = -1, core_wait_ns = 0, wake_ups = 0;
};

void ReadSchedule(unsigned long native_id, Schedule& schedule) {
  char path[64], text[96] = {};
  std::snprintf(path, sizeof path, "/proc/self/task/%lu/schedstat", native_id);
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  if (read(file, text, sizeof text - 1) > 0)
    std::sscanf(text, "%*s %" SCNd64 " %" SCNd64, &schedule.core_wait_ns, &schedule.wake_ups);
  close(file);
}

// By native id: a thread's time on a core, its time spent waiting for one, and how often it was
// given one. It has the Python threads, and if `is_for_all` those of native libraries too.
nb::dict Schedules(bool is_for_all, unsigned long left_out) {
  const NoCollection no_collection;
  static auto& known = *new std::unordered_map<unsigned long, Schedule>;
  if (known.size() > kMaxKnownThreads) known.clear();
  nb::dict found;
  auto add = [&](unsigned long native_id) {
    if (native_id == left_out) return;
    Schedule& schedule = known[native_id];
    // The file is slow to read, and changes only when its thread runs.
    const int64_t cpu_ns = CpuNs(native_id);
    if (std::exchange(schedule.cpu_ns, cpu_ns) != cpu_ns) ReadSchedule(native_id, schedule);
    if (cpu_ns != 0)
      found[nb::int_(native_id)] = nb::make_tuple(cpu_ns, schedule.core_wait_ns, schedule.wake_ups);
  };
  if (DIR* folder = is_for_all ? opendir("/proc/self/task") : nullptr) {
    while (const dirent* entry = readdir(folder)) add(std::strtoul(entry->d_name, nullptr, 10));
    closedir(folder);
  } else {
    for (PyThreadState* state = FirstThread(); state; state = PyThreadState_Next(state))
      add(state->native_thread_id);
  }
  return found;
}

// Never freed: daemon threads outlive main.
auto& pauses = *new std::deque<std::pair<int64_t, int64_t>>;
int64_t began = 0;  // of the collection in progress

// For `gc.callbacks`. A Python function there would be traced by debuggers and by torch.compile.
void OnCollection(nb::str phase, nb::handle) {
  const int64_t now = ifrt::MonotonicNs();
  const bool is_start = PyUnicode_CompareWithASCIIString(phase.ptr(), "start") == 0;
  const int64_t start = std::exchange(began, is_start ? now : 0);
  if (is_start || start == 0 || now - start < kShortestPauseNs) return;
  if (pauses.size() == kMaxPauses) pauses.pop_front();
  pauses.emplace_back(start, now);
}

// When each of the latest collections that ended after `since_ns` began and ended, newest first.
nb::list Collections(int64_t since_ns) {
  const NoCollection no_collection;
  nb::list found;
  // Other callbacks, and finalizers, may give us the GIL before we have heard of the end.
  if (began != 0) found.append(nb::make_tuple(began, ifrt::MonotonicNs()));
  for (auto pause = pauses.rbegin(); pause != pauses.rend() && pause->second > since_ns; ++pause)
    found.append(nb::make_tuple(pause->first, pause->second));
  return found;
}

}  // namespace

void DefinePeeker(nb::module_& module);

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  DefinePeeker(module);
  module.def("python_threads", PythonThreads);
  module.def("stack_of_thread", StackOfThread);
  module.def("stack_of_coroutine", StackOfCoroutine);
  module.def("schedules", Schedules);
  module.def("on_collection", OnCollection);
  module.def("collections", Collections);
}
