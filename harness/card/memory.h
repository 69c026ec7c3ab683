// A card's memory, which is the host's and is counted, and the host's page-locked memory.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "streams.h"

namespace card {

struct Usage {
  int64_t allocated = 0, peak = 0;
  int64_t reserved = 0;  // What is freed stays in torch's cache until that is emptied.
  double fraction = 1;
};

inline std::array<Usage, kMostCards> usages;

// The context of a card's DataPtr. The host's views of it keep only `memory` alive, so a free counts at once.
struct Allocation {
  c10::Storage memory;
  int64_t size;
  c10::DeviceIndex card;
  const Stream* last_stream;  // that has used it
  int64_t last_use;           // among that stream's operations

  static void free(void* pointer) {
    std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(pointer));
    Lock lock(mutex);
    usages[allocation->card].allocated -= allocation->size;
  }

  static Allocation* of(const at::Tensor& tensor) {
    return tensor.storage().data_ptr().cast_context<Allocation>(&free);
  }
};

inline void check_room(int64_t size, c10::DeviceIndex index) {
  Lock lock(mutex);
  int64_t allowed = settings.bytes * usages[index].fraction, allocated = usages[index].allocated;
  TORCH_CHECK_WITH(
      OutOfMemoryError, allocated + size <= allowed, "CUDA out of memory. Tried to allocate ", size, " bytes. GPU ",
      int(index), " has a total capacity of ", settings.bytes, " bytes, of which ", allowed, " are allowed and ",
      allocated, " are allocated by PyTorch.");
}

// From now on this memory is the card's.
inline c10::DataPtr adopt(c10::Storage memory, c10::DeviceIndex index) {
  Stream& stream = current_stream(index);
  int64_t size = memory.nbytes();
  void* data = memory.mutable_data();
  Lock lock(mutex);
  check_room(size, index);
  Usage& usage = usages[index];
  usage.allocated += size;
  usage.peak = std::max(usage.peak, usage.allocated);
  usage.reserved = std::max(usage.reserved, usage.allocated);
  ++counts.allocations;
  // torch hands out memory that the kernels issued so far on this stream may still use.
  auto* allocation = new Allocation{std::move(memory), size, index, &stream, stream.clock[&stream]};
  return {data, allocation, &Allocation::free, c10::Device(c10::kCUDA, index)};
}

struct CardAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    check_room(size, checked(-1));
    c10::Storage memory(c10::Storage::use_byte_size_t(), size, c10::GetDefaultCPUAllocator());
    if (size) std::memset(memory.mutable_data(), 0xFF, size);  // NaN in every dtype that has one
    return adopt(std::move(memory), current_card);
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex index) override { usages[checked(index)].peak = usages[checked(index)].allocated; }

  void emptyCache(c10::MempoolId_t) override {
    Lock lock(mutex);
    for (Usage& usage : usages) usage.reserved = usage.allocated;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    const Usage& usage = usages[checked(index)];
    stats.allocated_bytes[0].current = usage.allocated;
    stats.allocated_bytes[0].peak = usage.peak;
    stats.reserved_bytes[0].current = usage.reserved;
    return stats;
  }
};

inline auto& card_allocator = *new CardAllocator;
inline auto& locked_ranges = *new std::map<const char*, size_t>;  // by where each starts

inline bool is_page_locked(const void* data) {
  Lock lock(mutex);
  auto after = locked_ranges.upper_bound(static_cast<const char*>(data));
  return after != locked_ranges.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

struct PageLockedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(std::max<size_t>(size, 1));
    Lock lock(mutex);
    locked_ranges[static_cast<char*>(data)] = size;
    return {data, data, &free, c10::kCPU};
  }

  static void free(void* data) {
    Lock lock(mutex);
    locked_ranges.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
};

inline auto& page_locked_allocator = *new PageLockedAllocator;

inline at::Tensor shaped_like(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A tensor on the CPU over the same bytes.
inline at::Tensor host_view(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(storage.nbytes() || !tensor.numel(), "CUDA error: an illegal memory access was encountered");
  Allocation* allocation = Allocation::of(tensor);
  auto* kept = new c10::Storage(allocation ? allocation->memory : storage);
  c10::DataPtr data(storage.mutable_data(), kept, [](void* each) { delete static_cast<c10::Storage*>(each); }, c10::kCPU);
  c10::Storage view(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetDefaultCPUAllocator(), true);
  return shaped_like(tensor, std::move(view), c10::DispatchKey::CPU);
}

inline void resize_storage(const c10::Storage& storage, int64_t size) {
  c10::DeviceGuard guard(storage.device());
  current_stream(-1).land();
  c10::DataPtr data = card_allocator.allocate(size);
  if (size_t kept = std::min<size_t>(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

}  // namespace card
