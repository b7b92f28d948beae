// Shares numbered tasks out over XLA's threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "cpu_windows.h"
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

// Adds up the tasks' parts in the order of their numbers, so that the threads make no difference.
// A part that is early is set aside, so that a slow thread does not hold up the others.
class OrderedSum {
 public:
  OrderedSum(Index size, Index tasks) : total_(size), early_(tasks) { total_.fill(0); }
  const Vectors &total() const { return total_; }

  // Take over `part`, and leave other memory of its size in its place.
  void add(Index task, Vectors &part) {
    std::unique_lock lock(mutex_);
    moved_on_.wait(lock, [&] { return task == next_ || !spare_.empty() || grow(); });
    if (task != next_) {
      early_[task] = std::exchange(part, std::move(spare_.back()));
      spare_.pop_back();
      return;
    }
    add_next(part);
    while (next_ < static_cast<Index>(early_.size()) && early_[next_].size() > 0) {
      spare_.push_back(std::move(early_[next_]));
      add_next(spare_.back());
    }
    moved_on_.notify_all();
  }

 private:
  static constexpr Index kMostSpareBytes = Index{16} << 20;

  void add_next(const Vectors &part) {
    for (Index n = 0; n < total_.size(); ++n) *total_.get(n) += *part.get(n);
    ++next_;
  }

  // It must not throw, or the tasks after this one would wait for ever.
  bool grow() noexcept try {
    const auto bytes = static_cast<Index>(total_.size() * sizeof(Lanes));
    if ((made_ + 1) * bytes > kMostSpareBytes) return false;
    spare_.reserve(made_ + 1);
    spare_.emplace_back(total_.size());
    ++made_;
    return true;
  } catch (const std::bad_alloc &) {
    return false;
  }

  Vectors total_;
  std::vector<Vectors> early_, spare_;
  Index next_ = 0, made_ = 0;
  std::mutex mutex_;
  std::condition_variable moved_on_;
};

}  // namespace capsjax
