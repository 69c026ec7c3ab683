// Operators on a card: each checks its devices, and runs the CPU's kernel on the host's view of its tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include "generator.h"
#include "memory.h"

namespace card {

inline void note_use(const at::Tensor& tensor, const Stream& stream, int64_t number) {
  if (Allocation* allocation = Allocation::of(tensor)) {
    Lock lock(mutex);
    allocation->last_stream = &stream;
    allocation->last_use = number;
  }
}

template <class Change>
c10::IValue with_tensors_changed(const c10::IValue& value, Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_tensors_changed(item, change));
  return list;
}

// One call of an operator, from the card's tensors to the host's and back.
class Launch {
 public:
  c10::DeviceIndex card = -1;
  bool waits_for_the_card = false;

  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack) : schema(op.schema()), stack(stack) {
    auto* value = &*(stack.end() - schema.arguments().size());
    for (const c10::Argument& argument : schema.arguments()) take(argument, *value++);
    TORCH_CHECK(
        card < 0 || !has_host_tensor, "Expected all tensors to be on the same device, but found at least two devices, ",
        "cuda:", int(card), " and cpu! (in ", schema.name(), ")");
  }

  Stream& issue() {
    Stream& stream = current_stream(card);
    stream.land();
    int64_t number = stream.issue();
    for (auto& [tensor, _] : views) note_use(tensor, stream, number);
    if (generator != nullptr) *generator = drawn_from(*generator);
    return stream;
  }

  void return_results() {
    for (auto& [tensor, view] : views) follow_resizing(tensor, view);
    auto to_card = [&](const at::Tensor& result) { return on_card(result); };
    for (auto value = stack.end() - schema.returns().size(); value != stack.end(); ++value)
      *value = with_tensors_changed(*value, to_card);
  }

 private:
  const c10::FunctionSchema& schema;
  torch::jit::Stack& stack;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 4> views;
  c10::IValue* generator = nullptr;
  bool has_host_tensor = false;

  void take(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      card = checked(value.toDevice().index());
      value = c10::Device(c10::kCPU);
    } else if (argument.name() == "generator") {
      generator = &value;
    } else if (value.isTensor() || value.isList()) {
      bool are_indices = argument.name() == "indices" && value.isList();
      bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      auto to_host = [&](const at::Tensor& tensor) {
        // A card takes indices from the host, by a copy that waits, and single numbers. A mask must be counted.
        waits_for_the_card |= are_indices && (!tensor.is_cuda() || tensor.scalar_type() == at::kBool);
        has_host_tensor |= !tensor.is_cuda() && !are_indices && (tensor.dim() > 0 || is_written);
        return tensor.is_cuda() ? view_of(tensor) : tensor;
      };
      value = with_tensors_changed(value, to_host);
    }
  }

  at::Tensor view_of(const at::Tensor& tensor) {
    TORCH_CHECK(
        card < 0 || card == tensor.get_device(),
        "Expected all tensors to be on the same device, but found at least two devices, cuda:", int(card), " and ",
        tensor.device(), "! (in ", schema.name(), ")");
    card = tensor.get_device();
    return views.emplace_back(tensor, host_view(tensor)).second;
  }

  at::Generator drawn_from(const c10::IValue& given) const {
    at::Generator source = given.isNone() ? default_generator(card) : given.toGenerator();
    TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return source.get<Generator>()->next();
  }

  // A kernel may resize its `out`.
  void follow_resizing(const at::Tensor& tensor, const at::Tensor& view) const {
    if (view.storage().data() != tensor.storage().data()) {
      tensor.storage().set_data_ptr_noswap(adopt(view.storage(), card));
      tensor.storage().set_nbytes(view.storage().nbytes());
    }
    if (view.sizes() != tensor.sizes() || view.strides() != tensor.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
  }

  at::Tensor on_card(const at::Tensor& result) const {
    for (auto& [tensor, view] : views)
      if (result.is_same(view)) return tensor;
    for (auto& [tensor, view] : views)
      if (result.is_alias_of(view)) return shaped_like(result, tensor.storage(), c10::DispatchKey::CUDA);
    size_t size = result.storage().nbytes();
    c10::Storage storage(c10::Storage::use_byte_size_t(), size, adopt(result.storage(), card), &card_allocator, true);
    return shaped_like(result, std::move(storage), c10::DispatchKey::CUDA);
  }
};

inline void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

template <bool kReadsOnTheHost>
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  HostOnly host_only;
  Launch launch(op, *stack);
  Stream& stream = launch.issue();
  if (kReadsOnTheHost || launch.waits_for_the_card) synchronise(stream);
  run_as_it_is(op, stack);
  launch.return_results();
}

inline void run_product(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor &left = (*stack)[stack->size() - 2].toTensor(), &right = stack->back().toTensor();
  double flops = 2.0 * left.numel() * right.size(-1);
  run_on_host<false>(op, stack);
  Stream& stream = current_stream(stack->back().toTensor().get_device());
  Lock lock(mutex);
  ++stream.products;
  stream.flops += flops;
}

// When a copy of this size that starts now would end. A card has one slot.
inline Time book_slot(c10::DeviceIndex index, int64_t size, double rate) {
  static std::array<Time, kMostCards> busy_until;
  Lock lock(mutex);
  return rate > 0 ? busy_until[index] = std::max(now(), busy_until[index]) + Seconds(size / rate) : now();
}

// Kernels that have run here may not have on a card, so this race cannot show in the numbers.
inline void refuse_early_reuse(const at::Tensor& target, Stream& stream) {
  Lock lock(mutex);
  const Allocation* allocation = Allocation::of(target);
  TORCH_CHECK(
      !allocation || std::max(stream.clock[allocation->last_stream], host_clock[allocation->last_stream]) >= allocation->last_use,
      "A race on the simulated card: a copy writes to memory that another stream may still be using.");
}

inline at::Tensor& copy_(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  HostOnly host_only;
  at::Tensor to = host_view(target), from = host_view(source);
  const at::Tensor& on_card = target.is_cuda() ? target : source;
  Stream& stream = current_stream(on_card.get_device());
  if (source.is_cuda()) current_stream(source.get_device()).land();
  if (target.is_cuda() && source.is_cuda()) {
    stream.land();
    int64_t number = stream.issue();
    for (const at::Tensor& tensor : {source, target}) note_use(tensor, stream, number);
    to.copy_(from);
    return target;
  }
  if (!target.numel()) return target;

  if (target.is_cuda()) refuse_early_reuse(target, stream);
  int64_t number = stream.issue(), size = target.numel() * target.element_size();
  note_use(on_card, stream, number);
  bool is_locked = is_page_locked((target.is_cuda() ? from : to).const_data_ptr());
  (source.is_cuda() ? counts.to_host : is_locked ? counts.locked_to_card : counts.pageable_to_card) += size;
  Time due = book_slot(on_card.get_device(), size, is_locked ? settings.locked_rate : settings.pageable_rate);
  if (!non_blocking || (source.is_cuda() && !is_locked)) {
    stream.enqueue({to, from, number, due});
    synchronise(stream);
    return target;
  }
  // Only page-locked memory is read late. The driver passes any other through a buffer, while the thread waits.
  stream.enqueue({to, is_locked && target.is_cuda() ? from : from.clone(), number, due});
  if (to.is_non_overlapping_and_dense()) std::memset(to.mutable_data_ptr(), 0xFF, size);
  if (!is_locked) std::this_thread::sleep_until(due);
  return target;
}

inline at::Tensor empty(
    c10::SymIntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(
      C10_AS_INTARRAYREF_SLOW(size), &card_allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
      c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(
    c10::SymIntArrayRef size, c10::SymIntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(
      C10_AS_INTARRAYREF_SLOW(size), C10_AS_INTARRAYREF_SLOW(stride), &card_allocator,
      c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

inline at::Tensor& set_empty_(at::Tensor& tensor) {
  return tensor.set_(at::empty({0}, tensor.options()));
}

}  // namespace card
