// Causal attention over the paged cache, the same for prefill and decode.
//
// A query takes its keys a segment at a time. Each segment has its own softmax, and they are merged
// in order. Segments, and a key's lane, follow from absolute positions. So nothing depends on where
// a chunk began, or on which thread had which segment.
#include <cfloat>
#include <cmath>
#include <functional>
#include <vector>

#include "attention_jobs.h"
#include "attention_products.h"
#include "functions.h"
#include "pool.h"
#include "scratch.h"

namespace rollserve {
namespace {

constexpr int kMaskedTo = 32;  // positions: whole blocks, and whole vectors of bf16

// A query's softmax over some keys. It comes with the values that it has mixed, [cache.dim].
struct Softmax {
  Vec total{};           // of the weights, lane by lane
  float top = -FLT_MAX;  // the highest score, which has weight 1
};

Vec alibi(const AttentionArgs& a, const Query& query, Ints keys) {
  const Vec slope = splat(a.alibi_slopes[query.head]);
  if (!a.alibi_in_bf16) return slope * __builtin_convertvector(keys - (query.sees.end - 1), Vec);
  const Vec positions = round_to_bf16(__builtin_convertvector(keys, Vec));
  return round_to_bf16(round_to_bf16(slope) * positions) * a.scale;
}

// Replaces the scores in `span` with their weights, which are zero where the query does not see.
template <int PerWord>
Softmax softmax(const AttentionArgs& a, const Query& query, Span span, float* scores) {
  const int32_t origin = span.begin / kSegment * kSegment;
  const int first = span.begin - origin, end = span.end - origin;
  for (int at = first; (a.softcap || a.alibi_slopes) && at < end; at += kLanes) {
    Vec s = load(scores + at);
    if (a.softcap) s = a.softcap * tanh(s / a.softcap);
    if (a.alibi_slopes) s += alibi(a, query, origin + at + lane_numbers());
    store(scores + at, s);
  }
  const auto mask = [&](int at) {
    const Ints position = origin + at + lane_numbers();
    const Ints seen = (position >= query.sees.begin) & (position < query.sees.end);
    store(scores + at, seen ? load(scores + at) : splat(-INFINITY));
  };
  for (int at = first; at < end && origin + at < query.sees.begin; at += kLanes) mask(at);
  for (int at = end; at > first && origin + at > query.sees.end; at -= kLanes) mask(at - kLanes);

  Vec tops[2] = {splat(-FLT_MAX), splat(-FLT_MAX)}, total{};
  for (int at = first; at < end; at += 2 * kLanes) {
    UNROLL for (int v = 0; v < 2; ++v) tops[v] = max(load(scores + at + v * kLanes), tops[v]);
  }
  const float top = max_lane(max(tops[0], tops[1]));
  for (int at = first; at < end; at += 2 * kLanes) {
    Vec weights[2];
    UNROLL for (int v = 0; v < 2; ++v) {
      const Vec below_top = load(scores + at + v * kLanes) - top;
      weights[v] = PerWord == 1 ? exp(below_top) : rough_exp(below_top);
      if (PerWord == 1) store(scores + at + v * kLanes, weights[v]);
    }
    total += weights[0] + weights[1];
#if HAS_BF16_DOT
    if (PerWord == 2) store(scores + at / 2, Bf16Dot::round(weights[0], weights[1]));
#endif
  }
  return {total, top};
}

// Adds a later segment's softmax and its values to those so far.
void merge(Softmax& so_far, float* mixed, const Softmax& next, const float* next_mixed,
           int64_t dim) {
  const bool rises = next.top > so_far.top;
  const Vec shrink = exp(splat(-std::abs(next.top - so_far.top)));
  const auto combine = [&](Vec old, Vec added) {
    return rises ? fma(old, shrink, added) : fma(added, shrink, old);
  };
  so_far = {combine(so_far.total, next.total), rises ? next.top : so_far.top};
  for (int64_t d = 0; d < dim; d += kLanes) {
    store(mixed + d, combine(load(mixed + d), load(next_mixed + d)));
  }
}

const float* input_of(const AttentionArgs& a, const Query& query) {
  const int64_t heads_in_row = a.heads + (a.only_queries ? 0 : 2 * a.cache.kv_heads);
  return a.qkv + (query.token * heads_in_row + query.head) * a.cache.head_dim;
}

float* output_of(const AttentionArgs& a, const Query& query) {
  return a.out + (query.token * a.heads + query.head) * a.cache.head_dim;
}

void write_output(const AttentionArgs& a, const Query& query, const Softmax& softmax,
                  const float* mixed) {
  const int64_t head_dim = a.cache.head_dim;
  float* out = output_of(a, query);
  const float sink = a.sinks ? exp(splat(a.sinks[query.head] - softmax.top))[0] : 0;
  const float inverse = 1 / (reduce(softmax.total, std::plus<>()) + sink);
  for (int64_t d = 0; d < head_dim; d += kLanes) {
    store_first(out + d, load(mixed + d) * inverse, head_dim - d);
  }
}

// Writes a query's vector, scaled, in the keys' type.
template <int PerWord>
void read_query(const AttentionArgs& a, const Query& query, Word* words) {
  const int64_t head_dim = a.cache.head_dim;
  const float* x = input_of(a, query);
  float scale = a.scale;
  if (const auto [strength, period, offset] = a.temperature; strength) {
    scale *= 1 + strength * std::log1p(float((query.sees.end - 1 + offset) / period));
  }
  const auto scaled = [&](int64_t d) { return load_first(x + d, head_dim - d) * scale; };
  for (int64_t d = 0; d < a.cache.dim; d += PerWord * kLanes) {
    if (PerWord == 1) store(words + d, scaled(d));
#if HAS_BF16_DOT
    if (PerWord == 2) store(words + d / 2, Bf16Dot::round(scaled(d), scaled(d + kLanes)));
#endif
  }
}

// Some of a job's queries, with their vectors, and their softmaxes and mixed values so far.
struct QueryRows {
  const Query* queries;
  const Word* vectors;  // [count, cache.dim], as is `mixed`
  Softmax* so_far;
  float* mixed;
  int64_t count;
};

// Merges keys into the rows' softmaxes, segment by segment. `next` is what the thread reads after.
template <class Products>
ALWAYS_INLINE void add_keys(const AttentionArgs& a, const Reading& reading, const Reading& next,
                            const QueryRows& own, float* segment_mixed) {
  const int64_t dim = a.cache.dim;
  const Split tiles(own.count, Products::kRows);
  const auto& [pages, keys] = reading;
  Products::prepare(tiles.length);
  for (int32_t at = keys.widened_to(kSegment).begin; at < keys.end; at += kSegment) {
    const Reading rest{pages, {at + kSegment, keys.end}};
    Prefetcher ahead({pages, keys & Span{at, at + kSegment}}, rest.keys.empty() ? next : rest);
    for (int64_t t = 0; t < tiles.count; ++t) {
      const int64_t first = tiles.start(t), rows = tiles.size(t);
      const Query* tile = own.queries + first;
      const Span span = Span{at, at + kSegment} & Span{tile[0].sees.begin, tile[rows - 1].sees.end};
      if (span.empty()) continue;
      alignas(kCacheLine) Scores scores[Products::kRows];
      Softmax softmaxes[Products::kRows];
      Products::score(pages, own.vectors + first * dim, rows, span, ahead, scores);
      for (int64_t r = 0; r < rows; ++r) {
        softmaxes[r] =
            softmax<Products::kPerWord>(a, tile[r], span.widened_to(kMaskedTo), scores[r]);
      }
      Products::mix(pages, scores, rows, span, ahead, segment_mixed);
      for (int64_t r = 0; r < rows; ++r) {
        if ((span & tile[r].sees).empty()) continue;
        merge(own.so_far[first + r], own.mixed + (first + r) * dim, softmaxes[r],
              segment_mixed + r * dim, dim);
      }
    }
  }
}

// Computes each query's softmax over the job's keys, and calls done(query, softmax, mixed values).
template <class Products, class Done>
void attend(const AttentionArgs& a, const std::vector<Job>& jobs, size_t number, Done done) {
  const Job& job = jobs[number];
  constexpr int kMaxRows = kTilesPerJob * Products::kRows;
  // With room for the last tile to be a full one, which AMX reads whole.
  const int64_t dim = a.cache.dim, size = (job.count + Products::kRows) * dim;
  thread_local Scratch scratch;
  float* mixed = scratch.reserve<float>(2 * size + Products::kRows * dim);
  Word* vectors = reinterpret_cast<Word*>(mixed + size);
  float* segment_mixed = mixed + 2 * size;
  std::fill_n(mixed, job.count * dim, 0.f);

  thread_local std::vector<Softmax> so_far;
  so_far.assign(job.count, {});
  Query queries[kMaxRows];
  for (int64_t r = 0; r < job.count; ++r) {
    queries[r] = query_of(a, job, r);
    // Tokens' rows lie too far apart for the CPU to foresee.
    prefetch_array<prefetch_to_l1>(input_of(a, queries[r]), a.cache.head_dim);
    prefetch_array<prefetch_to_write>(output_of(a, queries[r]), a.cache.head_dim);
  }
  for (int64_t r = 0; r < job.count; ++r) {
    read_query<Products::kPerWord>(a, queries[r], vectors + r * dim);
  }

  // A thread mostly takes jobs in order.
  const Job& next_job = jobs[std::min(number + 1, jobs.size() - 1)];
  for (int64_t index = 0, parts = count_parts(a, job); index < parts; ++index) {
    const auto [first, count, reading] = part_of(a, job, index);
    const Part next = index + 1 < parts ? part_of(a, job, index + 1) : part_of(a, next_job, 0);
    const QueryRows rows{queries + first, vectors + first * dim, so_far.data() + first,
                         mixed + first * dim, count};
    add_keys<Products>(a, reading, next.reading, rows, segment_mixed);
  }
  for (int64_t r = 0; r < job.count; ++r) done(queries[r], so_far[r], mixed + r * dim);
}

// With few queries and many threads, each segment is a job, and a second pass merges them.
template <class Products>
void attend_by_segment(const AttentionArgs& a, int64_t num_queries) {
  const std::vector<Job> jobs = make_jobs(a, Products::kRows, true);
  const int64_t dim = a.cache.dim, segments = ceil_div(a.max_blocks * kBlockSize, kSegment);
  thread_local Scratch softmax_scratch, mixed_scratch;
  Softmax* softmaxes = softmax_scratch.reserve<Softmax>(num_queries * segments);
  float* mixes = mixed_scratch.reserve<float>(num_queries * segments * dim);
  parallel_for(jobs.size(), [&](int64_t j) {
    attend<Products>(
        a, jobs, j, [&](const Query& query, const Softmax& softmax, const float* mixed) {
          const int64_t at =
              (query.token * a.heads + query.head) * segments + jobs[j].keys.begin / kSegment;
          softmaxes[at] = softmax;
          std::copy_n(mixed, dim, mixes + at * dim);
        });
  });
  parallel_rows(num_queries, segments * dim, [&](int64_t index) {
    const Query query = query_at(a, index / a.heads, index % a.heads);
    const Span keys = query.sees.widened_to(kSegment);
    const int64_t first = index * segments + keys.begin / kSegment;
    for (int64_t next = first + 1; next < index * segments + keys.end / kSegment; ++next) {
      merge(softmaxes[first], mixes + first * dim, softmaxes[next], mixes + next * dim, dim);
    }
    write_output(a, query, softmaxes[first], mixes + first * dim);
  });
}

template <class Products>
void attend_all(const AttentionArgs& a) {
  const int64_t num_queries = a.cu_seqlens_q[a.sequences] * a.heads;
  if (a.cache.kv_heads * a.sequences < num_threads() && num_queries <= 4 * num_threads()) {
    return attend_by_segment<Products>(a, num_queries);
  }
  const std::vector<Job> jobs = make_jobs(a, Products::kRows, false);
  parallel_for(jobs.size(), [&](int64_t j) {
    attend<Products>(a, jobs, j, [&](const auto&... result) { write_output(a, result...); });
  });
}

}  // namespace

void attention(const AttentionArgs& a) {
#if HAS_AMX
  if (a.cache.is_bf16) return attend_all<AmxProducts>(a);
#elif HAS_BF16_DOT
  if (a.cache.is_bf16) return attend_all<VectorProducts<Bf16Dot>>(a);
#endif
  attend_all<VectorProducts<Fp32Dot>>(a);
}

}  // namespace rollserve
