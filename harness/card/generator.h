// A card's random numbers. As on a real one, the state is a seed and an offset, and the numbers are not the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "streams.h"

namespace card {

struct Generator final : c10::GeneratorImpl {
  struct {
    uint64_t seed, offset;
  } state{c10::detail::getNonDeterministicRandom(true), 0};

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl(c10::Device(c10::kCUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // For one operation.
  at::Generator next() {
    std::lock_guard<std::mutex> lock(mutex_);
    state.offset += 4;
    return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(state.seed) + state.offset));
  }

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t current_seed() const override { return state.seed; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    twin->state = state;
    return twin;
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto& generators = *new std::array<at::Generator, kMostCards>;
  Lock lock(mutex);
  at::Generator& generator = generators[checked(index)];
  if (!generator.defined()) generator = at::make_generator<Generator>(checked(index));
  return generator;
}

}  // namespace card
