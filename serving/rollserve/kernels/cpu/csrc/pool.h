// The kernels' threads. They spin between the ops of a step, and sleep when the steps stop.
#pragma once

#include <cstdint>
#include <vector>

namespace rollserve {

// The caller's own thread counts as one. Given the address of an OpenMP runtime's GOMP_parallel,
// the kernels run on its threads: between torch's ops, ours and its would spin in each other's way.
//
// If `cpus` is not empty, thread i is kept to those of entry i * cpus.size() / count: a NUMA
// node's.
void set_threads(int count, uintptr_t gomp_parallel,
                 const std::vector<std::vector<int>>& cpus = {});

// The threads that a parallel loop would have. Within a job that is one: the job runs it in order.
int num_threads();

// Starts or stops counting, and returns how many jobs each parallel loop has had since it started.
std::vector<int64_t> count_jobs(bool on);

void run_jobs(int64_t count, void (*call)(const void* context, int64_t job), const void* context);

// Calls f(0) ... f(count - 1), each on whichever thread is free, and returns when all have.
template <class F>
void parallel_for(int64_t count, const F& f) {
  run_jobs(count, [](const void* f, int64_t job) { (*static_cast<const F*>(f))(job); }, &f);
}

// Calls f(row) for rows of `width` floats, in jobs large enough to repay their hand-over.
template <class F>
void parallel_rows(int64_t rows, int64_t width, const F& f) {
  const int64_t per_job = 1 + 8192 / (width + 1);
  parallel_for((rows + per_job - 1) / per_job, [&](int64_t job) {
    for (int64_t row = job * per_job; row < rows && row < (job + 1) * per_job; ++row) f(row);
  });
}

}  // namespace rollserve
