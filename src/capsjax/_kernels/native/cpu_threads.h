// Shares work out over XLA's threads.
//
// A call is cut into jobs, such as a few examples each. A thread does a job from start to end, as
// a series of loops, and a thread that finds no job left helps with the others' loops. So a large
// batch needs no waiting, and a single example still uses every thread. No result depends on who
// does what: the tasks of a loop write to places of their own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "cpu_memory.h"
#include "xla/ffi/api/ffi.h"

namespace capsjax {

// Some consecutive numbers.
struct Range {
  Index first, end;

  Index size() const { return end - first; }
  // Number n of `count` nearly equal parts.
  Range part(Index n, Index count) const {
    return {first + size() * n / count, first + size() * (n + 1) / count};
  }
};

// The loops of one thread, which other threads can help with.
class alignas(128) Loops {
 public:
  int owner = 0;

  // Call `task(n, thread)` for each n below `count`. It may not throw.
  template <class Task>
  void each(Index count, const Task &task) {
    task_ = &task;
    run_ = [](const void *task, Index n, int thread) {
      (*static_cast<const Task *>(task))(n, thread);
    };
    run_all(count);
  }

  // Call `task(range, thread)` with parts of the numbers below `count`, each of which stands for
  // about `cost` operations on vectors.
  template <class Task>
  void in_ranges(Index count, Index cost, const Task &task) {
    const Index parts = std::min(count, divide_up(count * cost, kLeastCost));
    each(parts, [&](Index n, int thread) { task(Range{0, count}.part(n, parts), thread); });
  }

  // Do one task if there is any. The owner takes the first and the others the last, so that the
  // same data tends to stay with the same core from loop to loop.
  bool help(int thread) {
    uint64_t left = left_.load(std::memory_order_relaxed);
    uint64_t first = 0;
    uint64_t end = 0;
    do {
      first = left >> 32, end = left & 0xffffffff;
      if (first == end) return false;
    } while (!left_.compare_exchange_weak(left, thread == owner ? left + (1ULL << 32) : left - 1,
                                          std::memory_order_acquire));
    run_(task_, static_cast<Index>(thread == owner ? first : end - 1), thread);
    unfinished_.fetch_sub(1, std::memory_order_release);
    return true;
  }

 private:
  static constexpr Index kLeastCost = 4096;

  void run_all(Index count) {
    if (count == 1) return run_(task_, 0, owner);
    unfinished_.store(count, std::memory_order_relaxed);
    left_.store(count, std::memory_order_release);
    while (help(owner)) continue;
    while (unfinished_.load(std::memory_order_acquire) > 0) std::this_thread::yield();
  }

  const void *task_ = nullptr;
  void (*run_)(const void *, Index, int) = nullptr;
  std::atomic<uint64_t> left_{0};  // The first task that nobody has taken, and the end of those.
  std::atomic<Index> unfinished_{0};
};

class Threads {
 public:
  // For a call of about `cost` operations on vectors. Without a pool, the caller works alone.
  Threads(xla::ffi::ThreadPool *pool, Index cost)
      : pool_(pool),
        count_(
            pool ? std::clamp<Index>(cost / kLeastCost, 1, std::max<Index>(pool->num_threads(), 1))
                 : 1) {}

  int count() const { return static_cast<int>(count_); }

  // A thread that takes a job calls `make_worker(loops)` once, and the result with each job.
  template <class MakeWorker>
  void share_out(Index jobs, MakeWorker make_worker) const {
    std::vector<Loops> loops(count_);
    std::atomic<Index> next{0};
    std::atomic<int> owners{0};
    std::atomic<bool> is_out_of_memory{false};
    const auto work = [&](int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      loops[thread].owner = thread;
      ++owners;
      try {
        if (Index job = next++; job < jobs) {
          auto worker = make_worker(loops[thread]);
          for (; job < jobs; job = next++) worker(job);
        }
      } catch (const std::bad_alloc &) {
        is_out_of_memory = true;
      }
      --owners;
      for (Index other = thread + 1; owners > 0; ++other) {
        while (loops[other % count_].help(thread)) continue;
        if (other % count_ == thread) std::this_thread::yield();
      }
    };
    on_each_thread(&work,
                   [](const void *w, int thread) { (*static_cast<decltype(&work)>(w))(thread); });
    if (is_out_of_memory) throw std::bad_alloc();
  }

  // One job, `action(loops)`.
  template <class Action>
  void together(Action action) const {
    share_out(1, [&](Loops &loops) { return [&](Index /*job*/) { action(loops); }; });
  }

 private:
  static constexpr Index kLeastCost = 1 << 15;  // Waking a thread takes about as long.

  // The caller works too and waits only for threads that have begun, so a busy pool cannot hold
  // it up.
  void on_each_thread(const void *work, void (*run)(const void *, int)) const {
    struct Crew {
      std::mutex mutex;
      std::condition_variable left;
      int working = 0;
      bool is_over = false;
    };
    const auto crew = std::make_shared<Crew>();  // A late thread may find the call gone.
    for (int thread = 1; thread < count_; ++thread) {
      pool_->Schedule([crew, work, run, thread] {
        std::unique_lock lock(crew->mutex);
        if (crew->is_over) return;
        ++crew->working;
        lock.unlock();
        run(work, thread);
        lock.lock();
        --crew->working;
        crew->left.notify_one();
      });
    }
    run(work, 0);
    std::unique_lock lock(crew->mutex);
    crew->is_over = true;
    crew->left.wait(lock, [&] { return crew->working == 0; });
  }

  xla::ffi::ThreadPool *pool_;
  Index count_;
};

// Add `count` arrays of `size` floats, which lie one after another, to the first of them.
inline void add_up(Loops &loops, float *arrays, Index count, Index size) {
  if (count < 2) return;
  loops.in_ranges(size, divide_up(count, kWidth), [&](Range range, int /*thread*/) {
    for (Index n = 1; n < count; ++n) {
      add(arrays + range.first, arrays + n * size + range.first, range.size());
    }
  });
}

// Call `action(group, pool)` for each group. The threads share whichever there are more of: groups,
// or the examples of each.
template <class Action>
void each_group(xla::ffi::ThreadPool *pool, Index groups, Index examples, Action action) {
  if (groups <= std::max<Index>(examples, 1)) {
    for (Index group = 0; group < groups; ++group) action(group, pool);
    return;
  }
  Threads(pool, groups << 15).share_out(groups, [&](Loops & /*loops*/) {
    return [&](Index group) { action(group, nullptr); };
  });
}

}  // namespace capsjax
