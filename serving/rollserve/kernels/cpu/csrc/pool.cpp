#include "pool.h"

#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace rollserve {
namespace {

// Longer than the Python between two steps, so that no step begins by waking threads.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kBusyLooks = 4096;

// Most waits are over within microseconds. After that, yielding lets the HTTP front have a core
// that we are only waiting on.
template <class Condition>
bool spin_until(Condition holds) {
  for (int i = 0; i < kBusyLooks; ++i) {
    if (holds()) return true;
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// A thread's run of jobs. Neighbouring jobs read neighbouring memory, so the owner works from the
// front, where its prefetches lead, and threads that have finished theirs help from the back.
class alignas(64) Share {
 public:
  void assign(int32_t begin, int32_t end) { jobs_ = {begin, end}; }

  bool any() const {
    const Range jobs = jobs_;
    return jobs.begin < jobs.end;
  }

  int32_t claim(bool front) {  // or -1
    for (Range jobs = jobs_; jobs.begin < jobs.end;) {
      const Range rest{jobs.begin + front, jobs.end - !front};
      if (jobs_.compare_exchange_weak(jobs, rest)) return front ? jobs.begin : rest.end;
    }
    return -1;
  }

 private:
  struct alignas(8) Range {
    int32_t begin, end;
  };
  std::atomic<Range> jobs_{{0, 0}};
};

// Keeps this thread to some CPUs, if any are given. It is no harm if the system refuses.
void keep_to([[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  if (!cpus.empty()) sched_setaffinity(0, sizeof set, &set);
#endif
}

thread_local std::optional<std::vector<int64_t>> job_counts;
thread_local bool is_in_job = false;

using GompParallel = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

class Pool {
 public:
  int size() const { return size_; }

  void resize(int size, GompParallel openmp, const std::vector<std::vector<int>>& cpus) {
    std::lock_guard<std::mutex> only_caller(caller_);
    stopping_ = true;
    wake();
    for (auto& helper : helpers_) helper.join();
    helpers_.clear();
    stopping_ = false;
    size_ = size;
    openmp_ = openmp;
    shares_ = std::vector<Share>(size);
    for (int i = 1; i < size && !openmp; ++i) {
      const std::vector<int> own = cpus.empty() ? std::vector<int>() : cpus[i * cpus.size() / size];
      helpers_.emplace_back([this, i, own] {
        keep_to(own);
        help(i);
      });
    }
  }

  // Waits for the jobs, never for the helpers: one that the system has set aside delays nobody.
  void run(int64_t count, void (*call)(const void*, int64_t), const void* context) {
    std::lock_guard<std::mutex> only_caller(caller_);
    call_ = call;
    context_ = context;
    unfinished_ = count;
    const int64_t size = size_;
    const auto start = [&](int i) { return (count * i + size - 1) / size; };
    for (int i = 0; i < size; ++i) shares_[i].assign(start(i), start(i + 1));
    if (openmp_) {
      arrivals_ = 0;
      const auto work = [](void* self) {
        Pool& pool = *static_cast<Pool*>(self);
        pool.drain(pool.arrivals_++);
      };
      openmp_(work, this, size, 0);
    } else {
      if (sleepers_ > 0) wake();
      drain(0);
      while (!spin_until([this] { return unfinished_ == 0; })) continue;
    }
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  // The task is read only after a claim, because an unfinished job is what keeps it in place.
  void drain(int home) {
    int64_t done = 0;
    is_in_job = true;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(home + i) % shares_.size()];
      for (int32_t job; (job = share.claim(i == 0)) >= 0; ++done) attempt(job);
    }
    is_in_job = false;
    if (done) unfinished_ -= done;
  }

  // A job may run out of memory. Its caller must not unwind while others still use its stack.
  void attempt(int32_t job) {
    try {
      call_(context_, job);
    } catch (...) {
      std::lock_guard<std::mutex> lock(sleep_);
      failure_ = std::current_exception();
    }
  }

  void help(int home) {
    const auto wanted = [&] { return shares_[home].any() || stopping_; };
    while (!stopping_) {
      if (!spin_until(wanted)) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        if (!wanted()) alarm_.wait(lock);
        --sleepers_;
      }
      drain(home);
    }
  }

  void wake() {
    std::lock_guard<std::mutex> lock(sleep_);
    alarm_.notify_all();
  }

  alignas(64) std::atomic<int64_t> unfinished_{0};
  void (*call_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<int> arrivals_{0};
  alignas(64) std::atomic<int> sleepers_{0}, size_{1};
  std::atomic<bool> stopping_{false};
  std::vector<Share> shares_{1};
  alignas(64) std::mutex caller_, sleep_;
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

void set_threads(int count, uintptr_t gomp_parallel, const std::vector<std::vector<int>>& cpus) {
  pool().resize(count, reinterpret_cast<GompParallel>(gomp_parallel), cpus);
}

int num_threads() { return is_in_job ? 1 : pool().size(); }

std::vector<int64_t> count_jobs(bool on) {
  const std::vector<int64_t> counts = job_counts.value_or(std::vector<int64_t>());
  job_counts.reset();
  if (on) job_counts.emplace();
  return counts;
}

void run_jobs(int64_t count, void (*call)(const void*, int64_t), const void* context) {
  if (is_in_job) {
    for (int64_t job = 0; job < count; ++job) call(context, job);
    return;
  }
  if (job_counts) job_counts->push_back(count);
  if (count == 1) return call(context, 0);
  pool().run(count, call, context);
}

}  // namespace rollserve
