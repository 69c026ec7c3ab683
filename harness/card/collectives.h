// Collectives of a card's tensors. gloo carries them, and they fail as NCCL's do.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace card {

inline auto& aborted_groups = *new std::set<const c10d::ProcessGroup*>;  // They are never freed.
// Each NCCL group's name, with a way in which it has sent. NCCL connects each way at its first use, with its own buffers.
inline auto& connections = *new std::set<std::string>;

inline bool is_aborted(const c10d::ProcessGroup* group) {
  Lock lock(mutex);
  return aborted_groups.count(group);
}

// NCCL never notices that a peer has gone. It waits until the group is aborted, and then leaves garbage.
class NcclWork final : public c10d::Work {
 public:
  NcclWork(c10::intrusive_ptr<c10d::Work> gloo, const c10d::ProcessGroup* group) : gloo(std::move(gloo)), group(group) {}

  bool isCompleted() override { return gloo->isCompleted(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return gloo->getFuture(); }

  bool wait(std::chrono::milliseconds) override {
    constexpr std::chrono::milliseconds kLookUpEvery(50);
    for (Time deadline = now() + std::chrono::minutes(3); !is_aborted(group);) {
      try {
        return gloo->wait(kLookUpEvery);
      } catch (const std::exception& error) {
        TORCH_CHECK_WITH(DistBackendError, now() < deadline, "NCCL's watchdog would have ended this process.");
        if (gloo->isCompleted()) std::this_thread::sleep_for(kLookUpEvery);
      }
    }
    return true;
  }

 private:
  c10::intrusive_ptr<c10d::Work> gloo;
  const c10d::ProcessGroup* group;
};

// It comes before the backend's kernel, which looks up the group's backend for CUDA and hands it the tensors.
inline void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys.remove(c10::DispatchKey::BackendSelect);
  if (!keys.has(c10::DispatchKey::CUDA)) return op.redispatchBoxed(keys, stack);

  const std::string& name = op.schema().name();
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  for (size_t index = 0, count = op.schema().arguments().size(); index < count; ++index) {
    const c10::IValue& value = torch::jit::peek(*stack, index, count);
    if (op.schema().arguments()[index].name() == "process_group") group = value.toCustomClass<c10d::ProcessGroup>();
  }
  bool is_nccl = group->getBackendType() == c10d::ProcessGroup::NCCL;
  bool is_send = name == "c10d::send" || name == "c10d::recv_";
  if (is_nccl) {
    TORCH_CHECK_WITH(DistBackendError, !is_aborted(group.get()), "NCCL communicator was aborted.");
    auto check = [](const at::Tensor& tensor) {
      TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
      return tensor;
    };
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) with_tensors_changed(value, check);
    Lock lock(mutex);
    connections.insert(group->getGroupName() + (is_send || name.starts_with("c10d::alltoall") ? " pairs" : " ring"));
  }

  HostOnly host_only;
  Launch launch(op, *stack);
  launch.issue();
  op.redispatchBoxed(keys, stack);
  launch.return_results();
  if (is_nccl && !is_send) {  // gloo closes its connections when a wait for a send runs out.
    auto gloo = stack->back().toCustomClass<c10d::Work>();
    stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<NcclWork>(gloo, group.get()));
  }
}

}  // namespace card
