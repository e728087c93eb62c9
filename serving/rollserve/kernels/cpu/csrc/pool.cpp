#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace rollserve {
namespace {

// Longer than the Python between two steps, so that no step begins by waking threads.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Yielding, rather than pausing, lets the HTTP front have a core that we are only waiting on.
template <class Condition>
bool spin_until(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

using GompParallel = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

class Pool {
 public:
  int size() const { return size_; }

  void resize(int size, GompParallel openmp) {
    std::lock_guard<std::mutex> only_caller(caller_);
    stopping_ = true;
    wake();
    for (auto& helper : helpers_) helper.join();
    helpers_.clear();
    stopping_ = false;
    size_ = size;
    openmp_ = openmp;
    for (int i = 1; i < size && !openmp; ++i) helpers_.emplace_back([this] { help(); });
  }

  // Waits for the jobs, never for the helpers: one that the system has set aside delays nobody.
  void run(int64_t count, void (*call)(const void*, int64_t), const void* context) {
    std::lock_guard<std::mutex> only_caller(caller_);
    call_ = call;
    context_ = context;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (openmp_)
      return openmp_([](void* self) { static_cast<Pool*>(self)->drain(); }, this, size_, 0);
    if (sleepers_ > 0) wake();
    drain();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  // The task is read only after a claim, because an unfinished job is what keeps it in place.
  void drain() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(context_, count_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  void help() {
    const auto wanted = [this] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
      if (!spin_until(wanted)) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        if (!wanted()) alarm_.wait(lock);
        --sleepers_;
      }
      drain();
    }
  }

  void wake() {
    std::lock_guard<std::mutex> lock(sleep_);
    alarm_.notify_all();
  }

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  void (*call_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0}, size_{1};
  std::atomic<bool> stopping_{false};
  std::mutex caller_, sleep_;
  std::condition_variable alarm_;
  std::vector<std::thread> helpers_;
  GompParallel openmp_ = nullptr;
};

// Never destroyed: the engine's thread may still be in a kernel when the process exits.
Pool& pool() {
  static Pool* const instance = new Pool;
  return *instance;
}

}  // namespace

void set_threads(int count, uintptr_t gomp_parallel) {
  pool().resize(count, reinterpret_cast<GompParallel>(gomp_parallel));
}

int num_threads() { return pool().size(); }

void run_jobs(int64_t count, void (*call)(const void*, int64_t), const void* context) {
  if (count == 1) return call(context, 0);
  pool().run(count, call, context);
}

}  // namespace rollserve
