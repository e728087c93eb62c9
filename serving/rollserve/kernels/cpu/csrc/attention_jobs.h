// Divides a step's attention into jobs for the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "attention_pages.h"
#include "pool.h"

namespace rollserve {

constexpr int kTilesPerJob = 8;  // a segment stays in L2 while they all use it

// One head of one token.
struct Query {
  int64_t token, head;
  Span sees;
};

// Queries that share a KV head, numbered token by token and then head by head, and some keys.
struct Job {
  int64_t sequence, kv_head, first, count;
  Span keys;
  // If not 0, the queries are those of several sequences, each of which has one token. All have
  // the same pages up to this position, a whole number of segments, where `keys` begins.
  int32_t shared = 0;
};

inline Query query_at(const AttentionArgs& a, int64_t token, int64_t head) {
  const int32_t end = a.positions[token] + 1;
  if (a.is_chunked) return {token, head, {(end - 1) / a.window * a.window, end}};
  return {token, head, {a.window ? std::max(0, end - a.window) : 0, end}};
}

inline Query query_of(const AttentionArgs& a, const Job& job, int64_t row) {
  const int64_t group = a.heads / a.cache.kv_heads, number = job.first + row;
  return query_at(a, a.cu_seqlens_q[job.sequence] + number / group,
                  job.kv_head * group + number % group);
}

// A job is read in parts: the keys that all its queries share, if any, and then each sequence's
// own.
struct Part {
  int64_t first, count;  // of the job's queries
  Reading reading;
};

inline int64_t count_parts(const AttentionArgs& a, const Job& job) {
  return job.shared ? 1 + job.count / (a.heads / a.cache.kv_heads) : 1;
}

inline Part part_of(const AttentionArgs& a, const Job& job, int64_t index) {
  const int64_t group = a.heads / a.cache.kv_heads, member = std::max<int64_t>(0, index - 1);
  const int64_t first = member * group, count = index ? group : job.count;
  const Span wanted = job.shared && !index ? Span{0, job.shared} : job.keys;
  const Span keys = wanted & Span{query_of(a, job, first).sees.begin,
                                  query_of(a, job, first + count - 1).sees.end};
  const int32_t* block_table = a.block_tables + (job.sequence + member) * a.max_blocks;
  return {first, count, {{a.cache, block_table, job.kv_head, keys.end - 1}, keys}};
}

// Returns the position up to which two decoding sequences have the same pages, in whole segments.
inline int32_t shared_length(const AttentionArgs& a, int64_t one, int64_t other) {
  const auto decodes = [&](int64_t s) { return a.cu_seqlens_q[s + 1] - a.cu_seqlens_q[s] == 1; };
  if (a.window || !decodes(one) || !decodes(other)) return 0;
  const int32_t end =
      std::min(a.positions[a.cu_seqlens_q[one]], a.positions[a.cu_seqlens_q[other]]);
  const int32_t *blocks = a.block_tables + one * a.max_blocks, *last = blocks + end / kBlockSize;
  const int32_t* differs = std::mismatch(blocks, last, a.block_tables + other * a.max_blocks).first;
  return (differs - blocks) * kBlockSize / kSegment * kSegment;
}

// Neighbouring sequences that can read a prefix together, or one sequence by itself.
struct Run {
  int64_t first, count;
  int32_t shared;
};

inline std::vector<Run> find_runs(const AttentionArgs& a, int64_t longest) {
  std::vector<Run> runs;
  for (int64_t s = 0; s < a.sequences; ++s) {
    const int32_t shared =
        s && runs.back().count < longest ? shared_length(a, runs.back().first, s) : 0;
    if (!shared) {
      runs.push_back({s, 1, 0});
      continue;
    }
    Run& run = runs.back();
    run.shared = run.count++ == 1 ? shared : std::min(run.shared, shared);
  }
  return runs;
}

// Head by head, so that a prefix which sequences share comes from memory once.
inline std::vector<Job> make_jobs(const AttentionArgs& a, int64_t tile_rows, bool by_segment) {
  const int64_t group = a.heads / a.cache.kv_heads;
  // A run fits in a job, and leaves each thread a few jobs.
  const int64_t longest_run = std::min(kTilesPerJob * tile_rows / group,
                                       a.cache.kv_heads * a.sequences / (3 * num_threads()));
  const std::vector<Run> runs = find_runs(a, longest_run);
  std::vector<Job> jobs;
  for (int64_t kv_head = 0; kv_head < a.cache.kv_heads; ++kv_head) {
    for (const auto [s, count, shared] : runs) {
      if (shared) {
        jobs.push_back({s, kv_head, 0, count * group, {shared, INT32_MAX}, shared});
        continue;
      }
      const int64_t rows = (a.cu_seqlens_q[s + 1] - a.cu_seqlens_q[s]) * group;
      if (rows == 0) continue;
      const Job whole{s, kv_head, 0, rows, {}};
      const Span keys =
          Span{query_of(a, whole, 0).sees.begin, query_of(a, whole, rows - 1).sees.end}.widened_to(
              kSegment);
      const int32_t length = by_segment ? kSegment : keys.end - keys.begin;
      // Fewer queries in a job, where full jobs would leave threads without any.
      const int64_t pieces = a.cache.kv_heads * a.sequences * ((keys.end - keys.begin) / length);
      int64_t size =
          std::clamp<int64_t>(rows / ceil_div(num_threads(), pieces), 1, kTilesPerJob * tile_rows);
      if (size > tile_rows && size < rows) size -= size % tile_rows;
      for (int64_t first = 0; first < rows; first += size) {
        for (int32_t at = keys.begin; at < keys.end; at += length) {
          jobs.push_back({s, kv_head, first, std::min(size, rows - first), {at, at + length}});
        }
      }
    }
  }
  return jobs;
}

}  // namespace rollserve
