// Streams and events. Kernels run at once, copies to and from the host wait in a queue, and each stream has a clock
// that says what it has waited for.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

namespace card {

constexpr int kMostCards = 16;
constexpr int kStreams = 33;  // the default one, and torch's pool

using Seconds = std::chrono::duration<double>;
using Time = std::chrono::time_point<std::chrono::steady_clock, Seconds>;
using Lock = std::lock_guard<std::recursive_mutex>;

inline Time now() { return std::chrono::steady_clock::now(); }

struct Settings {
  int cards = 0;
  int64_t bytes = 0;
  double flops = 0;
  double pageable_rate = 0, locked_rate = 0;  // bytes a second, or 0 for no delay
};

struct Counts {
  std::atomic<int64_t> synchronisations{0}, allocations{0};
  std::atomic<int64_t> pageable_to_card{0}, locked_to_card{0}, to_host{0};  // bytes
};

inline Settings settings;
inline Counts counts;
inline std::recursive_mutex mutex;  // of all bookkeeping. No tensor is freed under it, since that may need the GIL.
inline std::set<int> contexts;      // the cards that this process has touched

struct Stream;
using Clock = std::map<const Stream*, int64_t>;  // how many of each stream's operations are known to have ended
inline Clock host_clock;

inline void join(Clock& clock, const Clock& other) {
  for (auto [stream, count] : other) clock[stream] = std::max(clock[stream], count);
}

struct LateCopy {
  at::Tensor target, source;  // as the host sees them
  int64_t number;             // among its stream's operations
  Time due;
};

struct Stream {
  Clock clock;
  int64_t products = 0;  // of matrices, among its operations
  double flops = 0;      // of those

  int64_t issue() {
    Lock lock(mutex);
    return ++clock[this];
  }

  Clock snapshot() {
    Lock lock(mutex);
    clock.try_emplace(this, 0);
    return clock;
  }

  void enqueue(LateCopy copy) {
    std::lock_guard<std::mutex> lock(queue_mutex);
    queue.push_back(std::move(copy));
  }

  // Make the late copies among the first `count` operations.
  void land(int64_t count = INT64_MAX) {
    std::vector<LateCopy> landed;  // It outlives the lock.
    std::lock_guard<std::mutex> lock(queue_mutex);
    while (!queue.empty() && queue.front().number <= count) {
      HostOnly host_only;
      landed.push_back(std::move(queue.front()));
      queue.pop_front();
      std::this_thread::sleep_until(landed.back().due);
      landed.back().target.copy_(landed.back().source);
    }
  }

  bool is_due(int64_t count) {
    std::lock_guard<std::mutex> lock(queue_mutex);
    return std::none_of(queue.begin(), queue.end(), [&](auto& copy) { return copy.number <= count && copy.due > now(); });
  }

  // For our own operations on the host's view of tensors, which no mode, autograd or autocast may see.
  struct HostOnly {
    c10::InferenceMode may_write{c10::InferenceMode::is_enabled()};
    c10::impl::ExcludeDispatchKeyGuard excluded{
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
  };

 private:
  std::mutex queue_mutex;
  std::deque<LateCopy> queue;
};

using HostOnly = Stream::HostOnly;

inline auto& streams = *new std::array<std::array<Stream, kStreams>, kMostCards>;  // Threads may outlive the statics.
inline thread_local c10::DeviceIndex current_card = 0;
inline thread_local std::array<c10::StreamId, kMostCards> current_streams{};

inline c10::DeviceIndex checked(c10::DeviceIndex index) {
  index = index < 0 ? current_card : index;
  TORCH_CHECK(index < settings.cards, "CUDA error: invalid device ordinal");
  return index;
}

inline Stream& stream_at(c10::DeviceIndex index, c10::StreamId id) {
  Lock lock(mutex);
  contexts.insert(checked(index));
  return streams[checked(index)][id];
}

inline Stream& stream_of(const c10::Stream& stream) { return stream_at(stream.device_index(), stream.id()); }
inline Stream& current_stream(c10::DeviceIndex index) { return stream_at(index, current_streams[checked(index)]); }

inline void wait_on_host(Stream& stream, const Clock& until) {
  stream.land(until.at(&stream));
  Lock lock(mutex);
  join(host_clock, until);
}

inline void synchronise(Stream& stream) {
  ++counts.synchronisations;
  wait_on_host(stream, stream.snapshot());
}

struct Event {
  Stream* stream;
  Clock clock;
  Time time;
  int64_t products;
  double flops;

  int64_t count() const { return clock.at(stream); }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream named(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, checked(device.index())), id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return settings.cards; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_card}; }
  void setDevice(c10::Device device) const override { current_card = checked(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_card = device.index(); }

  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current_card, checked(device.index()))};
  }

  c10::Stream getStream(c10::Device device) const override {
    return named(device, current_streams[checked(device.index())]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return named(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int> made{0};
    return named(device, 1 + made++ % (kStreams - 1));
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return named(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    Stream& stream = stream_of(on);
    delete static_cast<Event*>(*event);
    *event = new Event{&stream, stream.snapshot(), now(), stream.products, stream.flops};
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  void block(void* pointer, const c10::Stream& waiting) const override {
    if (auto* event = static_cast<Event*>(pointer)) {
      event->stream->land(event->count());
      Lock lock(mutex);
      join(stream_of(waiting).clock, event->clock);
    }
  }

  bool queryEvent(void* pointer) const override {
    auto* event = static_cast<Event*>(pointer);
    if (event && !event->stream->is_due(event->count())) return false;
    if (event) wait_on_host(*event->stream, event->clock);
    return true;
  }

  void synchronizeEvent(void* pointer) const override {
    if (auto* event = static_cast<Event*>(pointer)) {
      ++counts.synchronisations;
      wait_on_host(*event->stream, event->clock);
    }
  }

  void synchronizeStream(const c10::Stream& stream) const override { synchronise(stream_of(stream)); }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    ++counts.synchronisations;
    for (int id = 0; id < kStreams; ++id) wait_on_host(stream_at(index, id), stream_at(index, id).snapshot());
  }

  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override {}

  // In milliseconds. Products alone go at the card's own rate, so that cards which share a CPU measure as equal.
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    auto &start = *static_cast<Event*>(first), &end = *static_cast<Event*>(second);
    {
      Lock lock(mutex);
      TORCH_CHECK(host_clock[end.stream] >= end.count(), "Both events must be completed before calculating elapsed time.");
    }
    int64_t products = end.products - start.products;
    if (products > 0 && products == end.count() - start.count()) return 1000 * (end.flops - start.flops) / settings.flops;
    return 1000 * (end.time - start.time).count();
  }
};

}  // namespace card
