// Stands in for libcuda.so.1, with a clock and errors that the test scripts. It refuses what the
// driver API's documentation does not allow. See test_cuda_timer.py.
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

namespace {

enum { kInvalidValue = 1, kInvalidContext = 201, kInvalidHandle = 400, kNotReady = 600 };
enum { kCaptureUnsupported = 900 };

// `busy_until` is when the work that is in it so far will have ended.
struct Stream {
  intptr_t context;
  int64_t busy_until = 0;
};
struct Event {
  intptr_t context;
  int64_t time = -1;
};

std::mutex mutex;
thread_local std::vector<intptr_t> contexts;
int64_t now = 0, events_made = 0;
std::string failing;
thread_local int capture_mode = 0;
bool is_capturing = false;

#define BEGIN()                \
  std::lock_guard lock(mutex); \
  if (failing == __func__) return 999
#define NEED_CONTEXT(wanted) \
  if (contexts.empty() || contexts.back() != (wanted)) return kInvalidContext

}  // namespace

extern "C" {

int cuStreamGetCtx(Stream* stream, intptr_t* context) {
  BEGIN();
  return *context = stream->context, 0;
}
int cuCtxPushCurrent_v2(intptr_t context) {
  BEGIN();
  return context ? (contexts.push_back(context), 0) : kInvalidValue;
}
int cuCtxPopCurrent_v2(intptr_t* context) {
  if (contexts.empty()) return kInvalidContext;
  return *context = contexts.back(), contexts.pop_back(), 0;
}
int cuStreamCreate(Stream** stream, unsigned flags) {
  BEGIN();
  if (contexts.empty()) return kInvalidContext;
  return flags == 1 ? (*stream = new Stream{contexts.back()}, 0) : kInvalidValue;
}
int cuEventCreate(Event** event, unsigned flags) {
  BEGIN();
  if (contexts.empty()) return kInvalidContext;
  return flags == 0 ? (++events_made, *event = new Event{contexts.back()}, 0) : kInvalidValue;
}
int cuEventRecord(Event* event, Stream* stream) {
  BEGIN();
  NEED_CONTEXT(stream->context);
  if (event->context != stream->context) return kInvalidHandle;
  return event->time = stream->busy_until > now ? stream->busy_until : now, 0;
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
  BEGIN();
  return std::swap(*mode, capture_mode), 0;
}
int cuEventQuery(Event* event) {
  BEGIN();
  if (is_capturing && capture_mode == 0) return kCaptureUnsupported;
  NEED_CONTEXT(event->context);
  return event->time > now ? kNotReady : 0;
}
int cuEventElapsedTime(float* milliseconds, Event* first, Event* second) {
  BEGIN();
  NEED_CONTEXT(first->context);
  if (first->time < 0 || second->time < 0 || first->context != second->context) {
    return kInvalidHandle;
  }
  if (first->time > now || second->time > now) return kNotReady;
  if (first->time > second->time) return kInvalidValue;  // the documentation promises nothing
  return *milliseconds = (second->time - first->time) / 1e6, 0;
}

// The script

Stream* new_stream(intptr_t context) { return new Stream{context}; }
void enqueue(Stream* stream, int64_t ns) {
  std::lock_guard lock(mutex);
  stream->busy_until = (stream->busy_until > now ? stream->busy_until : now) + ns;
}
void advance(int64_t ns) {
  std::lock_guard lock(mutex);
  now += ns;
}
void fail(const char* name) {
  std::lock_guard lock(mutex);
  failing = name;
}
void capture_elsewhere(bool is_on) { is_capturing = is_on; }
int own_capture_mode() { return capture_mode; }
int64_t count_events() { return events_made; }
int64_t context_depth() { return contexts.size(); }
}
