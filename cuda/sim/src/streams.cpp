// Streams and events. Time is the number of pieces of work submitted: a piece finishes
// after SIMGPU_LAG more have been submitted, or when something waits for it.
#include <unordered_map>

#include "sim.h"

namespace sim {

struct Event {
  int device;
  unsigned flags;
  bool recorded = false;
  Frontier frontier;
  std::shared_ptr<Capture> capture;
};

static auto& streams = immortal<std::unordered_map<CUstream, Stream*>>();
static auto& events = immortal<std::unordered_map<CUevent, std::unique_ptr<Event>>>();
static Stream* const default_streams = new Stream[kMaxDevices];
// Streams that no handle names: destroyed ones until their work is done, and each thread's own.
static auto& destroyed_streams = immortal<std::vector<Stream*>>();
static auto& thread_streams = immortal<std::vector<Stream*>>();
static void (*wait_observer)() = nullptr, (*mapping_observer)() = nullptr;
static uint64_t now = 0, device_finished[kMaxDevices], idle_polls = 0;

static bool is_default(const Stream* stream) { return stream == &default_streams[stream->device]; }

static void merge(Frontier& into, const Frontier& from) {
  for (auto [stream, time] : from) into[stream] = std::max(into[stream], time);
}

static void finish(const Frontier& frontier) {
  for (auto [stream, time] : frontier) stream->finished = std::max(stream->finished, time);
}

static bool seen_finished(const Stream* stream, uint64_t time) {
  return time <= stream->finished || time <= device_finished[stream->device];
}

// True if each piece of `work` comes before `point` in stream order, or the host saw it finish.
bool precedes(const Frontier& work, const Frontier& point) {
  for (auto [stream, time] : work) {
    auto reached = point.find(stream);
    if (!seen_finished(stream, time) && (reached == point.end() || reached->second < time)) return false;
  }
  return true;
}

static bool is_busy(Stream* stream) {
  auto last = stream->frontier.find(stream);
  return last != stream->frontier.end() && !seen_finished(stream, last->second);
}

// The last piece of work on every stream of a device, unless the host saw it finish.
Frontier all_work(int device) {
  Frontier work;
  auto add = [&](Stream* stream) {
    if (stream->device == device && is_busy(stream)) work[stream] = stream->frontier[stream];
  };
  std::erase_if(destroyed_streams, std::not_fn(is_busy));
  add(&default_streams[device]);
  for (auto [handle, stream] : streams) add(stream);
  for (Stream* stream : destroyed_streams) add(stream);
  for (Stream* stream : thread_streams) add(stream);
  return work;
}

size_t count_events() { return events.size(); }

// `observer` runs, outside the lock, whenever a thread is about to wait for an event or a device.
API void simgpu_observe_waits(void (*observer)()) { wait_observer = observer; }

void announce_wait() {
  if (wait_observer) wait_observer();
}

// The same for cuMemUnmap and cuMemSetAccess, which may wait for the device but prove nothing about it.
API void simgpu_observe_mappings(void (*observer)()) { mapping_observer = observer; }

void announce_mapping() {
  if (mapping_observer) mapping_observer();
}

static Stream* this_threads_stream(int device) {
  static thread_local Stream* own[kMaxDevices];
  if (!own[device]) thread_streams.push_back(own[device] = new Stream{.device = device});
  return own[device];
}

static CUresult poll(const Frontier& frontier) {
  // A caller that only spins submits nothing, so it is let through in the end.
  constexpr uint64_t kSpinLimit = 1000;
  for (auto [stream, time] : frontier) {
    if (seen_finished(stream, time) || now - time >= config().lag) continue;
    if (++idle_polls < kSpinLimit) return CUDA_ERROR_NOT_READY;
    idle_polls = 0;
    break;
  }
  finish(frontier);
  return CUDA_SUCCESS;
}

CUresult find_stream(CUstream handle, Stream** stream) {
  if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    int device;
    TRY(current_device(&device));
    *stream = handle == CU_STREAM_PER_THREAD ? this_threads_stream(device) : &default_streams[device];
    (*stream)->device = device;
    return CUDA_SUCCESS;
  }
  auto it = streams.find(handle);
  if (it == streams.end()) return CUDA_ERROR_INVALID_HANDLE;
  *stream = it->second;
  return CUDA_SUCCESS;
}

// Finds a stream that is about to be given work or waited for.
static CUresult use_stream(CUstream handle, Stream** stream) {
  TRY(find_stream(handle, stream));
  if (is_default(*stream)) return check_no_capture((*stream)->device, true);
  return (*stream)->capture && (*stream)->capture->invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                                           : CUDA_SUCCESS;
}

static CUresult find_event(CUevent handle, Event** event) {
  auto it = events.find(handle);
  if (it == events.end()) return CUDA_ERROR_INVALID_HANDLE;
  *event = it->second.get();
  return CUDA_SUCCESS;
}

CUresult submit(CUstream handle, Work work) {
  Stream* stream;
  TRY(use_stream(handle, &stream));
  if (Capture* capture = stream->capture.get()) {
    capture->nodes.push_back(std::move(work));
    capture->members[stream][stream] = capture->nodes.size();
    return CUDA_SUCCESS;
  }
  if (work) TRY(work());
  stream->frontier[stream] = ++now;
  idle_polls = 0;
  return CUDA_SUCCESS;
}

CUresult synchronize_device(int device) {
  TRY(check_no_capture(device, false));
  device_finished[device] = now;
  return CUDA_SUCCESS;
}

API CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  ENTER("cuStreamCreate");
  int device;
  TRY(current_device(&device));
  auto* stream = new Stream{.device = device, .priority = priority, .flags = flags};
  streams[*handle = reinterpret_cast<CUstream>(stream)] = stream;
  return CUDA_SUCCESS;
}

API CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, 0);
}

// The Stream itself is kept, as frontiers may still name it.
API CUresult cuStreamDestroy(CUstream handle) {
  ENTER("cuStreamDestroy");
  auto entry = streams.extract(handle);
  if (!entry) return CUDA_ERROR_INVALID_HANDLE;
  if (auto capture = entry.mapped()->capture) close_capture(*capture);
  destroyed_streams.push_back(entry.mapped());
  return CUDA_SUCCESS;
}

API CUresult cuStreamGetPriority(CUstream handle, int* priority) {
  ENTER("cuStreamGetPriority");
  Stream* stream;
  TRY(find_stream(handle, &stream));
  *priority = stream->priority;
  return CUDA_SUCCESS;
}

API CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  ENTER("cuStreamGetCtx");
  Stream* stream;
  TRY(find_stream(handle, &stream));
  *context = primary_context(stream->device);
  return CUDA_SUCCESS;
}

static CUresult observe_stream(CUstream handle, Stream** stream) {
  TRY(use_stream(handle, stream));
  if ((*stream)->capture) return invalidate(*(*stream)->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return check_unsafe_call();
}

API CUresult cuStreamQuery(CUstream handle) {
  ENTER("cuStreamQuery");
  Stream* stream;
  TRY(observe_stream(handle, &stream));
  return poll(stream->frontier);
}

API CUresult cuStreamSynchronize(CUstream handle) {
  ENTER("cuStreamSynchronize");
  Stream* stream;
  TRY(observe_stream(handle, &stream));
  finish(stream->frontier);
  return CUDA_SUCCESS;
}

API CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned) {
  ENTER("cuStreamWaitEvent");
  Stream* stream;
  Event* event;
  TRY(use_stream(handle, &stream));
  TRY(find_event(event_handle, &event));
  if (!event->capture) {
    if (stream->capture && event->recorded)
      return invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    merge(stream->frontier, event->frontier);
    std::erase_if(stream->frontier, [](auto work) { return seen_finished(work.first, work.second); });
    return CUDA_SUCCESS;
  }
  Capture& capture = *event->capture;
  if (capture.ended) return CUDA_ERROR_INVALID_VALUE;
  if (is_default(stream)) return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream->capture && stream->capture != event->capture)
    return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  stream->capture = event->capture;
  merge(capture.members[stream], event->frontier);
  return CUDA_SUCCESS;
}

API CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  ENTER("cuEventCreate");
  int device;
  TRY(current_device(&device));
  auto event = std::make_unique<Event>(device, flags);
  *handle = reinterpret_cast<CUevent>(event.get());
  events[*handle] = std::move(event);
  return CUDA_SUCCESS;
}

API CUresult cuIpcGetEventHandle(CUipcEventHandle* shared, CUevent handle) {
  ENTER("cuIpcGetEventHandle");
  Event* event;
  TRY(find_event(handle, &event));
  *shared = {{1}};
  return event->flags & CU_EVENT_INTERPROCESS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// Another process's work has always finished, as its bytes moved when it was submitted.
API CUresult cuIpcOpenEventHandle(CUevent* handle, CUipcEventHandle shared) {
  ENTER("cuIpcOpenEventHandle");
  return shared.reserved[0] ? cuEventCreate(handle, CU_EVENT_DISABLE_TIMING) : CUDA_ERROR_INVALID_HANDLE;
}

API CUresult cuEventDestroy(CUevent handle) {
  ENTER("cuEventDestroy");
  return events.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

API CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  ENTER("cuEventRecord");
  Stream* stream;
  Event* event;
  TRY(use_stream(stream_handle, &stream));
  TRY(find_event(handle, &event));
  if (event->device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
  event->recorded = true;
  event->capture = stream->capture;
  event->frontier = stream->capture ? stream->capture->members[stream] : stream->frontier;
  return CUDA_SUCCESS;
}

API CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
  ENTER("cuCtxRecordEvent");
  Event* event;
  TRY(check_context(context));
  TRY(find_event(handle, &event));
  TRY(check_no_capture(event->device, false));
  event->recorded = true;
  event->capture = nullptr;
  event->frontier = all_work(event->device);
  return CUDA_SUCCESS;
}

API CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned) {
  return cuEventRecord(event, stream);
}

static CUresult observe_event(CUevent handle, Event** event) {
  TRY(find_event(handle, event));
  if ((*event)->capture) return invalidate(*(*event)->capture, CUDA_ERROR_CAPTURED_EVENT);
  return check_unsafe_call();
}

API CUresult cuEventQuery(CUevent handle) {
  ENTER("cuEventQuery");
  Event* event;
  TRY(observe_event(handle, &event));
  return poll(event->frontier);
}

API CUresult cuEventSynchronize(CUevent handle) {
  announce_wait();
  ENTER("cuEventSynchronize");
  Event* event;
  TRY(observe_event(handle, &event));
  finish(event->frontier);
  return CUDA_SUCCESS;
}

// Not zero, because autotuners divide by it.
API CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  *milliseconds = 1;
  return CUDA_SUCCESS;
}

// CUDA 12.8 declares both names, and later headers give the second to the function above.
#ifndef cuEventElapsedTime
API CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime(milliseconds, start, end);
}
#endif

}  // namespace sim
