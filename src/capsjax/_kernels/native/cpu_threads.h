// Shares numbered tasks out over XLA's threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>

#include "cpu_lanes.h"
#include "xla/ffi/api/ffi.h"

namespace capsjax {

// Each thread calls `make_worker()` once, and the result with each task that it takes. Tasks start
// in order. The caller works too and waits only for threads that have begun, so a busy pool cannot
// hold it up. Without a pool it works alone.
template <class MakeWorker>
void share_out(xla::ffi::ThreadPool *pool, Index tasks, MakeWorker make_worker) {
  struct Crew {
    std::mutex mutex;
    std::condition_variable left;
    int working = 0;
    bool is_over = false;
  };
  const auto crew = std::make_shared<Crew>();  // A late thread may find the call gone.
  std::atomic<Index> next{0};
  std::atomic<bool> is_out_of_memory{false};
  const auto work = [&] {
    [[maybe_unused]] const FlushDenormals flush;
    try {
      auto worker = make_worker();
      for (Index task = next++; task < tasks; task = next++) worker(task);
    } catch (const std::bad_alloc &) {
      is_out_of_memory = true;
    }
  };
  for (Index n = 1; pool && n < std::min<Index>(tasks, pool->num_threads()); ++n) {
    pool->Schedule([crew, &work] {
      std::unique_lock lock(crew->mutex);
      if (crew->is_over) return;
      ++crew->working;
      lock.unlock();
      work();
      lock.lock();
      --crew->working;
      crew->left.notify_one();
    });
  }
  work();
  std::unique_lock lock(crew->mutex);
  crew->is_over = true;
  crew->left.wait(lock, [&] { return crew->working == 0; });
  if (is_out_of_memory) throw std::bad_alloc();
}

// Lets tasks finish in the order of their numbers, so that sums do not depend on the threads.
class Turns {
 public:
  template <class Action>
  void take(Index task, Action action) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return next_ == task; });
    action();
    ++next_;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Index next_ = 0;
};

}  // namespace capsjax
