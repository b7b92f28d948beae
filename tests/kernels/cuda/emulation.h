// As much of CUDA as the kernel uses, on a CPU. Each thread of a block is a fiber.
//
// A warp runs alone until it reaches a barrier, so the warps are as far apart as CUDA allows, and a
// missing barrier gives wrong values. Their order is reversed from one block to the next.
#pragma once

#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define __CUDACC__
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __expf expf

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned count() const { return x * y * z; }
  dim3 at(unsigned n) const { return {n % x, n / x % y, n / x / y}; }
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T __ldg(const T *x) {
  return *x;
}

using cudaStream_t = struct Stream *;
using cudaError_t = const char *;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

// XLA gives a CPU's calls no stream.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  template <class... Ignored>
  static std::optional<Type> Decode(Ignored &&...) {
    return nullptr;
  }
};

namespace emulation {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStack = 1 << 15;

enum State { kNew, kRunning, kShuffling, kAtBarrier, kDone };

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStack]};
  jmp_buf place;
  State state = kNew;
  unsigned shuffles = 0;
  float offered[2];  // Its last two shuffles, since other lanes may still want the earlier one.
};

inline thread_local std::vector<Fiber> fibers;
inline thread_local unsigned current;
inline thread_local jmp_buf scheduler;
inline thread_local std::function<void()> kernel;
inline thread_local cudaError_t error;

inline void wait(State state) {
  fibers[current].state = state;
  if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

inline void run_thread() {
  for (;;) {  // It serves one block after another.
    kernel();
    wait(kDone);
  }
}

inline void resume(unsigned thread) {
  current = thread;
  threadIdx = blockDim.at(thread);
  Fiber &fiber = fibers[thread];
  if (_setjmp(scheduler)) return;
  if (fiber.state != kNew) _longjmp(fiber.place, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, kStack};
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

// Run a warp up to its next barrier, and return whether it waits there.
inline bool run_warp(unsigned first) {
  for (;;) {
    unsigned counts[kDone + 1] = {};
    for (unsigned thread = first; thread < first + kWarp; ++thread) {
      if (fibers[thread].state != kDone) resume(thread);
      ++counts[fibers[thread].state];
    }
    if (counts[kShuffling] == 0) return counts[kAtBarrier] > 0;
    if (counts[kShuffling] < kWarp) error = "only some lanes of a warp reached a shuffle";
    if (error) return false;
  }
}

inline void run_block(bool is_reversed) {
  const unsigned warps = blockDim.count() / kWarp;
  for (unsigned thread = 0; thread < blockDim.count(); ++thread) {
    if (fibers[thread].state == kDone) fibers[thread].state = kRunning;
    fibers[thread].shuffles = 0;
  }
  for (bool is_waiting = true; is_waiting && !error;) {
    is_waiting = false;
    for (unsigned n = 0; n < warps; ++n) {
      is_waiting |= run_warp(kWarp * (is_reversed ? warps - 1 - n : n));
    }
  }
}

inline float shuffle(float x, unsigned lane) {
  const unsigned turn = fibers[current].shuffles++ % 2;
  fibers[current].offered[turn] = x;
  wait(kShuffling);
  return fibers[current / kWarp * kWarp + lane % kWarp].offered[turn];
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::kAtBarrier); }
inline float __shfl_sync(unsigned, float x, int lane) { return emulation::shuffle(x, lane); }
inline float __shfl_xor_sync(unsigned, float x, int gap) {
  return emulation::shuffle(x, emulation::current ^ gap);
}

template <class... Parameters, class... Arguments>
void cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*function)(Parameters...),
                        Arguments... arguments) {
  using namespace emulation;
  gridDim = config->gridDim, blockDim = config->blockDim;
  const unsigned threads = blockDim.count();
  if (gridDim.count() == 0 || threads == 0 || threads % kWarp || threads > kMostThreads) {
    error = "a launch has no blocks, or a number of threads that is not emulated";
  }
  fibers.resize(kMostThreads);
  kernel = [&] { function(arguments...); };
  for (unsigned block = 0; block < gridDim.count() && !error; ++block) {
    blockIdx = gridDim.at(block);
    run_block(block % 2);
  }
  if (error) fibers.clear();
}

inline cudaError_t cudaGetLastError() { return std::exchange(emulation::error, nullptr); }
inline const char *cudaGetErrorString(cudaError_t error) { return error; }
