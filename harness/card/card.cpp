// Registers the simulated card as the `cuda` device of a CPU build of torch.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/SDPBackend.h>
#include <torch/library.h>

#include "collectives.h"

namespace card {
namespace {

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return settings.cards > 0; }
  bool hasCUDA() const override { return settings.cards > 0; }
  int getNumGPUs() const override { return settings.cards; }
  c10::DeviceIndex deviceCount() const override { return settings.cards; }
  c10::DeviceIndex current_device() const override { return current_card; }
  c10::DeviceIndex getCurrentDevice() const override { return current_card; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return contexts.count(index); }
  bool isPinnedPtr(const void* data) const override { return is_page_locked(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &page_locked_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &card_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
};

// The fused kernels here have no gradient.
int64_t choose_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask,
    double dropout, bool, std::optional<double>, bool) {
  bool learns = at::GradMode::is_enabled() && (query.requires_grad() || key.requires_grad() || value.requires_grad());
  bool is_plain = query.dim() == 4 && key.sizes() == value.sizes() && query.sizes().slice(0, 2) == key.sizes().slice(0, 2) &&
      query.numel() && key.numel() && query.stride(3) == 1 && key.stride(3) == 1 && value.stride(3) == 1;
  if (learns || dropout > 0 || !is_plain || query.size(3) % 8 || query.element_size() > 4) return int64_t(at::SDPBackend::math);
  bool is_flash = !mask && query.element_size() == 2 && query.size(3) <= 256;
  return int64_t(is_flash ? at::SDPBackend::flash_attention : at::SDPBackend::efficient_attention);
}

const std::set<std::string> kOwn = {"empty.memory_format", "empty_strided", "copy_", "set_", "resize_", "_softmax"};
// Their kernels for the CPU touch no number, or call only other operators.
const std::set<std::string> kForAnyDevice = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "native_dropout",
    "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"};
// Their results, or the sizes of those, are needed on the host.
const std::set<std::string> kReadOnTheHost = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount",
    "repeat_interleave.Tensor"};
// These would choose among cuDNN's kernels.
const std::set<std::string> kComposite = {"convolution", "convolution_backward"};

const at::Tensor& resize_(const at::Tensor& tensor, c10::SymIntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sym_sizes() == sizes && !format) return tensor;
  auto size = C10_AS_INTARRAYREF_SLOW(sizes);
  size_t bytes = at::detail::computeStorageNbytesContiguous(size, tensor.element_size(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

// Only a card's kernel can widen its input.
void run_softmax(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (std::exchange(stack->back(), false).toBool()) stack->end()[-3] = stack->end()[-3].toTensor().to(at::kFloat);
  run_on_host<false>(op, stack);
}

template <auto kFunction>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kFunction>();
}

// A backend's fallback ranks below composite kernels, so each operator gets a kernel of its own.
void register_kernels() {
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& c10d = *new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    std::string name = op.name.substr(op.name.find("::") + 2) + (op.overload_name.empty() ? "" : "." + op.overload_name);
    c10::OperatorHandle handle = *c10::Dispatcher::singleton().findOp(op);
    if (op.getNamespace() == "c10d" && handle.hasKernelForDispatchKey(c10::DispatchKey::CUDA))
      c10d.impl(name.c_str(), boxed<&run_collective>());
    bool has_kernel = handle.hasKernelForDispatchKey(c10::DispatchKey::CPU) || kComposite.count(name);
    if (op.getNamespace() != "aten" || !has_kernel || kOwn.count(name)) continue;
    if (kForAnyDevice.count(name)) aten.impl(name.c_str(), boxed<&run_as_it_is>());
    else if (kReadOnTheHost.count(name)) aten.impl(name.c_str(), boxed<&run_on_host<true>>());
    else if (name == "mm") aten.impl(name.c_str(), boxed<&run_product>());
    else aten.impl(name.c_str(), boxed<&run_on_host<false>>());
  }
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  aten.impl("copy_", &copy_);
  aten.impl("set_", &set_empty_);
  aten.impl("resize_", &resize_);
  aten.impl("_softmax", boxed<&run_softmax>());
  aten.impl("record_stream", [](at::Tensor&, c10::Stream) {});
}

c10::Dict<std::string, int64_t> read_counts() {
  c10::Dict<std::string, int64_t> read;
  read.insert("synchronisations", counts.synchronisations.load());
  read.insert("allocations", counts.allocations.load());
  read.insert("pageable_to_card", counts.pageable_to_card.load());
  read.insert("locked_to_card", counts.locked_to_card.load());
  read.insert("to_host", counts.to_host.load());
  return read;
}

template <class Item, class Items>
std::vector<Item> listed(const Items& items) {
  Lock lock(mutex);
  return {items.begin(), items.end()};
}

}  // namespace

TORCH_LIBRARY(simulated_card, library) {
  // torch has cached its stand-in for the hooks before any extension loads.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &card_allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);

  library.def("register_kernels", &register_kernels);
  library.def("configure", [](int64_t cards, int64_t bytes, double flops, double pageable_rate, double locked_rate) {
    TORCH_CHECK(cards <= kMostCards, "At most ", kMostCards, " cards can be simulated.");
    settings = {int(cards), bytes, flops, pageable_rate, locked_rate};
  });
  library.def("lock_pages", [](int64_t address, int64_t size) {
    Lock lock(mutex);
    auto* start = reinterpret_cast<const char*>(address);
    return size > 0 && !is_page_locked(start) && !is_page_locked(start + size - 1) && locked_ranges.emplace(start, size).second;
  });
  library.def("unlock_pages", [](int64_t address) {
    Lock lock(mutex);
    return locked_ranges.erase(reinterpret_cast<const char*>(address)) > 0;
  });
  library.def("counts", &read_counts);
  library.def("contexts", [] { return listed<int64_t>(contexts); });
  library.def("take_connections", [] { return listed<std::string>(std::exchange(connections, {})); });
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("set_memory_fraction", [](double fraction, int64_t index) { usages[checked(index)].fraction = fraction; });
  library.def("memory_fraction", [](int64_t index) { return usages[checked(index)].fraction; });
  library.def("free_memory", [](int64_t index) {
    stream_at(index, 0);  // Asking opens the card.
    return settings.bytes - usages[index].reserved;
  });
  library.def("resize_storage", [](const at::Tensor& tensor, int64_t size) { resize_storage(tensor.storage(), size); });
  library.def("abort", [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
    Lock lock(mutex);
    aborted_groups.insert(c10::intrusive_ptr(group).release());
  });
}

}  // namespace card
