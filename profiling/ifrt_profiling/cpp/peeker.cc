// Reads the threads' stacks while the watcher cannot, because one long call holds the GIL.
//
// By the time the watcher has the GIL, that call's thread has often moved on, and its line is lost.
// Without the GIL no Python object may be touched, so this works on copies that the kernel makes:
// a pointer that has gone stale gives an error or nonsense, and never a crash.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "clock.h"

// Frames have no public layout, and it is known here only for these versions.
#define IFRT_CAN_PEEK (PY_VERSION_HEX < 0x030E0000)
#if IFRT_CAN_PEEK
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace nb = nanobind;

namespace {

constexpr size_t kMaxThreads = 256, kMaxFrames = 128, kMaxText = 1024, kMaxLineTable = 1 << 20;
constexpr int64_t kFirstWaitNs = 8'000'000, kLongestWaitNs = 1'000'000'000;
constexpr size_t kMaxPeeks = 32;  // that nobody has taken; the oldest goes

struct Frame {
  std::string file, function;
  int line;
};

struct Thread {
  unsigned long ident, native_id;
  uintptr_t request;  // the address of the value that its context has for the variable, or 0
  std::vector<Frame> stack;
};

#if IFRT_CAN_PEEK

class Memory {
 public:
  ~Memory() {
    if (file_ >= 0) close(file_);
  }

  bool Read(const void* address, void* copy, size_t size) const {
    return pread(file_, copy, size, reinterpret_cast<off_t>(address)) == static_cast<ssize_t>(size);
  }

  template <typename T>
  bool Read(const T* address, T& copy) const {
    return Read(address, &copy, sizeof copy);
  }

  // A `str` in UTF-8, or empty.
  std::string Text(PyObject* address) const {
    PyASCIIObject head;
    if (!Read(address, &head, sizeof head) || head.ob_base.ob_type != &PyUnicode_Type ||
        !head.state.compact || static_cast<size_t>(head.length) > kMaxText) {
      return {};
    }
    const size_t offset = head.state.ascii ? sizeof head : sizeof(PyCompactUnicodeObject);
    std::string raw(head.length * head.state.kind, '\0');
    if (!Read(reinterpret_cast<char*>(address) + offset, raw.data(), raw.size())) return {};
    std::string text;
    for (Py_ssize_t i = 0; i < head.length; ++i) {
      const Py_UCS4 letter = PyUnicode_READ(head.state.kind, raw.data(), i);
      const int more = (letter > 0x7F) + (letter > 0x7FF) + (letter > 0xFFFF);
      text += static_cast<char>((more ? 0xFF80 >> more : 0) | letter >> 6 * more);
      for (int n = more; n-- > 0;) text += static_cast<char>(0x80 | (letter >> 6 * n & 0x3F));
    }
    return text;
  }

 private:
  const int file_ = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
};

// `PyCode_Addr2Line` only reads, so it can be given a copy of the code and of its table of lines.
int LineOf(const Memory& memory, PyCodeObject& code, Py_ssize_t offset) {
  PyBytesObject head;
  if (!memory.Read(code.co_linetable, &head, sizeof head) ||
      static_cast<size_t>(head.ob_base.ob_size) > kMaxLineTable ||
      head.ob_base.ob_base.ob_type != &PyBytes_Type) {
    return 0;
  }
  const size_t size = sizeof head + head.ob_base.ob_size;
  std::vector<uint64_t> table(size / 8 + 8);  // with zeros after it, at which any number ends
  if (!memory.Read(code.co_linetable, table.data(), size)) return 0;
  reinterpret_cast<PyBytesObject*>(table.data())->ob_base = head.ob_base;
  code.co_linetable = reinterpret_cast<PyObject*>(table.data());
#if PY_VERSION_HEX < 0x030C0000
  code._co_linearray = nullptr;
#else
  code._co_monitoring = nullptr;
#endif
  const bool is_inside = offset >= 0 && offset < code.ob_base.ob_size * 2;
  return is_inside ? PyCode_Addr2Line(&code, static_cast<int>(offset)) : code.co_firstlineno;
}

std::vector<Frame> StackOf(const Memory& memory, const PyThreadState& state) {
#if PY_VERSION_HEX < 0x030D0000
  _PyCFrame c_frame;
  _PyInterpreterFrame* next = memory.Read(state.cframe, c_frame) ? c_frame.current_frame : nullptr;
#else
  _PyInterpreterFrame* next = state.current_frame;
#endif
  std::vector<Frame> stack;
  _PyInterpreterFrame frame;
  for (size_t n = 0; n < kMaxFrames && memory.Read(next, frame); ++n, next = frame.previous) {
#if PY_VERSION_HEX < 0x030D0000
    auto [address, instruction] = std::pair(frame.f_code, frame.prev_instr);
#else
    auto [address, instruction] =
        std::pair(reinterpret_cast<PyCodeObject*>(frame.f_executable), frame.instr_ptr);
#endif
    PyCodeObject code;
    if (!memory.Read(address, code) || code.ob_base.ob_base.ob_type != &PyCode_Type) continue;
    const char* first = reinterpret_cast<char*>(address) + offsetof(PyCodeObject, co_code_adaptive);
    stack.push_back({memory.Text(code.co_filename), memory.Text(code.co_qualname),
                     LineOf(memory, code, reinterpret_cast<char*>(instruction) - first)});
  }
  return stack;
}

// A context is a tree of small arrays, in which each variable's value follows the variable.
uintptr_t ValueIn(const Memory& memory, const void* node, uintptr_t variable, int& steps) {
  PyVarObject head;
  PyTypeObject type;
  char name[5];
  if (--steps < 0 || !memory.Read(node, &head, sizeof head) ||
      !memory.Read(head.ob_base.ob_type, type) || !memory.Read(type.tp_name, name, sizeof name) ||
      std::string(name, 4) != "hamt") {
    return 0;
  }
  const size_t size = type.tp_basicsize + (type.tp_itemsize ? head.ob_size * type.tp_itemsize : 0);
  std::vector<uintptr_t> words(std::min<size_t>(size / sizeof(uintptr_t), 80));
  if (!memory.Read(node, words.data(), words.size() * sizeof(uintptr_t))) return 0;
  for (size_t i = 2; i + 1 < words.size(); ++i) {
    if (words[i] == variable) return words[i + 1];
  }
  for (size_t i = 2; i < words.size(); ++i) {
    const auto* inner = reinterpret_cast<const void*>(words[i]);
    // Beside a variable is its value, which is the program's own and is not followed.
    PyObject before;
    const bool is_value = memory.Read(reinterpret_cast<const void*>(words[i - 1]), &before,
                                      sizeof before) && before.ob_type == &PyContextVar_Type;
    if (inner == nullptr || is_value) continue;
    if (const uintptr_t value = ValueIn(memory, inner, variable, steps)) return value;
  }
  return 0;
}

std::vector<Thread> Peek(PyInterpreterState* interpreter, uintptr_t variable) {
  struct Context {
    PyObject head;
    void *previous, *variables;
  } context;
  const Memory memory;
  std::vector<Thread> threads;
  PyThreadState state;
  for (PyThreadState* next = PyInterpreterState_ThreadHead(interpreter);
       threads.size() < kMaxThreads && memory.Read(next, state); next = state.next) {
    int steps = 512;
    const bool has_context = memory.Read(state.context, &context, sizeof context);
    threads.push_back({state.thread_id, state.native_thread_id,
                       has_context ? ValueIn(memory, context.variables, variable, steps) : 0,
                       StackOf(memory, state)});
  }
  return threads;
}

#else
std::vector<Thread> Peek(PyInterpreterState*, uintptr_t) { return {}; }
#endif

// A thread that peeks if the watcher does not come when it has said that it would.
class Peeker {
 public:
  // `variable` is the context variable that has the current request.
  explicit Peeker(nb::handle variable) {
    sigset_t all, before;  // a new thread inherits the mask, and signals are for the program's own
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    std::thread(Serve, state_, PyInterpreterState_Get(), reinterpret_cast<uintptr_t>(variable.ptr()))
        .detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  // On the monotonic clock, or infinity for not at all. It holds until the next call, as the watcher
  // can also lose the GIL in the middle of its work.
  void ExpectWatcher(double at_ns) {
    const std::lock_guard lock(state_->mutex);
    const bool is_expected = std::isfinite(at_ns);
    state_->planned_ns = is_expected ? static_cast<int64_t>(at_ns) : 0;
    state_->next_ns = is_expected ? state_->planned_ns + kFirstWaitNs : 0;
    if (is_expected && (!state_->sleeps_until_ns || state_->next_ns < state_->sleeps_until_ns))
      state_->changed.notify_one();
  }

  // The peeks since the last call, each with its time and its threads' ident, native id, request
  // and stack.
  nb::list Take() {
    Peeks peeks;
    {
      const std::lock_guard lock(state_->mutex);
      peeks.swap(state_->peeks);
    }
    auto text = [](const std::string& s) {
      return nb::steal(PyUnicode_DecodeUTF8(s.data(), s.size(), "replace"));
    };
    nb::list taken;
    for (const auto& [ns, threads] : peeks) {
      nb::list found;
      for (const auto& [ident, native_id, request, stack] : threads) {
        nb::list places;
        for (const auto& [file, function, line] : stack)
          places.append(nb::make_tuple(text(file), text(function), line));
        found.append(nb::make_tuple(ident, native_id, request, places));
      }
      taken.append(nb::make_tuple(ns, found));
    }
    return taken;
  }

  void Stop() {
    const std::lock_guard lock(state_->mutex);
    state_->is_stopped = true;
    state_->changed.notify_one();
  }

 private:
  using Peeks = std::deque<std::pair<int64_t, std::vector<Thread>>>;

  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    int64_t planned_ns = 0, next_ns = 0, sleeps_until_ns = 0;
    bool is_stopped = false;
    Peeks peeks;
  };

  static void Serve(std::shared_ptr<State> state, PyInterpreterState* interpreter,
                    uintptr_t variable) {
    std::unique_lock lock(state->mutex);
    while (!state->is_stopped) {
      const int64_t now = ifrt::MonotonicNs(), planned_ns = state->planned_ns;
      state->sleeps_until_ns = state->next_ns;
      if (state->next_ns == 0) {
        state->changed.wait(lock);
      } else if (now < state->next_ns) {
        state->changed.wait_for(lock, std::chrono::nanoseconds(state->next_ns - now));
      } else {
        // Ever more rarely, but often enough to see each of several long calls in one wait.
        state->next_ns = now + std::clamp((now - planned_ns) / 4, kFirstWaitNs, kLongestWaitNs);
        lock.unlock();
        std::vector<Thread> threads = Peek(interpreter, variable);
        lock.lock();
        if (state->peeks.size() == kMaxPeeks) state->peeks.pop_front();
        state->peeks.emplace_back(now, std::move(threads));
      }
    }
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace

void DefinePeeker(nb::module_& module) {
  nb::class_<Peeker>(module, "Peeker")
      .def(nb::init<nb::handle>())
      .def("expect_watcher", &Peeker::ExpectWatcher)
      .def("take", &Peeker::Take)
      .def("stop", &Peeker::Stop);
}
