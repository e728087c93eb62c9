// Causal attention over the paged cache, the same for prefill and decode.
//
// A query scores all its keys, then takes the softmax, then adds its values in order of position.
// A key's lane follows from its absolute position. So nothing depends on where a chunk began.
#include <algorithm>
#include <cmath>
#include <vector>

#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "simd.h"

namespace rollserve {
namespace {

constexpr int kTileKeys = kTileVecs * kLanes;
static_assert(kBlockSize % kLanes == 0, "a vector of keys must lie within one block");

// One sequence's cache for one KV head.
struct Pages {
  const Cache& cache;
  const int32_t* block_table;
  int64_t kv_head;

  int64_t page(int64_t position) const {
    return block_table[position / kBlockSize] * cache.kv_heads + kv_head;
  }
  const float* keys(int64_t position) const {
    return cache.keys + page(position) * cache.head_dim * kBlockSize + position % kBlockSize;
  }
  const float* values(int64_t position) const {
    return cache.values + (page(position) * kBlockSize + position % kBlockSize) * cache.value_dim;
  }
};

// Positions [begin, end).
struct Span {
  int32_t begin, end;
};

int32_t round_down(int32_t position) { return position / kLanes * kLanes; }

// scores[r][position] = queries[r] . key, for the whole tiles of keys that cover `span`.
template <int Rows>
void score(const Pages& pages, const float* queries, Span span, float* scores, int64_t stride) {
  const int64_t head_dim = pages.cache.head_dim;
  for (int32_t at = round_down(span.begin); at < span.end; at += kTileKeys) {
    const float* keys[kTileVecs];
    for (int v = 0; v < kTileVecs; ++v) {  // past the end, any block that we own will do
      keys[v] = pages.keys(std::min(at + v * kLanes, round_down(span.end - 1)));
    }
    Vec sums[Rows][kTileVecs] = {};
    tile(sums, queries, head_dim, head_dim, [&](int64_t d, Vec* k) {
      UNROLL for (int v = 0; v < kTileVecs; ++v) k[v] = load(keys[v] + d * kBlockSize);
    });
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kTileVecs; ++v) {
        store(scores + r * stride + at + v * kLanes, sums[r][v]);
      }
    }
  }
}

Vec alibi(const AttentionArgs& a, int64_t head, Ints keys, int32_t query) {
  const Vec slope = splat(a.alibi_slopes[head]);
  if (!a.alibi_in_bf16) return slope * __builtin_convertvector(keys - query, Vec);
  const Vec positions = round_to_bf16(__builtin_convertvector(keys, Vec));
  return round_to_bf16(round_to_bf16(slope) * positions) * a.scale;
}

// Replaces the scores in `span` with their unnormalised softmax, and returns its sum.
float softmax(const AttentionArgs& a, int64_t head, Span span, float* scores) {
  Vec top = splat(-INFINITY);
  for (int32_t at = round_down(span.begin); at < span.end; at += kLanes) {
    const Ints position = at + lane_numbers();
    Vec s = load(scores + at) * a.scale;
    if (a.softcap) s = a.softcap * tanh(s / a.softcap);
    if (a.alibi_slopes) s += alibi(a, head, position, span.end - 1);
    s = (position >= span.begin) & (position < span.end) ? s : splat(-INFINITY);
    top = s > top ? s : top;
    store(scores + at, s);
  }
  const float shift = max_lane(top);
  Vec sum{};
  for (int32_t at = round_down(span.begin); at < span.end; at += kLanes) {
    const Vec weight = exp(load(scores + at) - shift);
    store(scores + at, weight);
    sum += weight;
  }
  return sum_lanes(sum);
}

// out[r][d...] += weights[r][position] * value[d...], for each position of `span` in turn.
template <int Rows, int Vecs>
void mix_columns(const Pages& pages, const float* weights, int64_t stride, Span span, int64_t d,
                 float* out) {
  const int64_t value_dim = pages.cache.value_dim;
  Vec sums[Rows][Vecs];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = load(out + r * value_dim + d + v * kLanes);
  }
  for (int32_t at = span.begin, count; at < span.end; at += count) {
    count = std::min(kBlockSize - at % kBlockSize, span.end - at);
    const float* values = pages.values(at) + d;
    tile(sums, weights + at, stride, count, [&](int64_t t, Vec* value) {
      UNROLL for (int v = 0; v < Vecs; ++v) value[v] = load(values + t * value_dim + v * kLanes);
    });
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vecs; ++v) store(out + r * value_dim + d + v * kLanes, sums[r][v]);
  }
}

template <int Rows>
void mix(const Pages& pages, const float* weights, int64_t stride, Span span, float* out) {
  if (span.begin >= span.end) return;
  for (int64_t d = 0; d < pages.cache.value_dim; d += kTileKeys) {
    with_constant<kTileVecs>((pages.cache.value_dim - d) / kLanes, [&](auto vecs) {
      mix_columns<Rows, decltype(vecs)::value>(pages, weights, stride, span, d, out);
    });
  }
}

// A tile of queries that share a KV head. They are numbered token by token, then head by head.
struct Job {
  int64_t sequence, kv_head, first, count;
};

template <int Rows>
void attend(const AttentionArgs& a, const Job& job) {
  const Cache& cache = a.cache;
  const Pages pages{cache, a.block_tables + job.sequence * a.max_blocks, job.kv_head};
  const int64_t group = a.heads / cache.kv_heads;

  int64_t tokens[Rows], heads[Rows];
  Span spans[Rows], any{INT32_MAX, 0}, all{0, INT32_MAX};
  for (int r = 0; r < Rows; ++r) {
    tokens[r] = a.cu_seqlens_q[job.sequence] + (job.first + r) / group;
    heads[r] = job.kv_head * group + (job.first + r) % group;
    const int32_t end = a.positions[tokens[r]] + 1;
    spans[r] = {a.window ? std::max(0, end - a.window) : 0, end};
    any = {std::min(any.begin, spans[r].begin), std::max(any.end, end)};
    all = {std::max(all.begin, spans[r].begin), std::min(all.end, end)};
  }
  if (all.begin >= all.end) all = {any.end, any.end};

  const int64_t stride = round_down(any.end) + kTileKeys + kLanes;
  thread_local std::vector<Vec> scratch;
  const size_t needed = ceil_div(Rows * (stride + cache.value_dim + cache.head_dim), kLanes);
  if (scratch.size() < needed) scratch.resize(2 * needed);
  float* scores = reinterpret_cast<float*>(scratch.data());
  float* mixed = scores + Rows * stride;
  float* queries = mixed + Rows * cache.value_dim;

  for (int r = 0; r < Rows; ++r) {
    const int64_t at = tokens[r] * (a.heads + 2 * cache.kv_heads) + heads[r];
    std::copy_n(a.qkv + at * cache.head_dim, cache.head_dim, queries + r * cache.head_dim);
  }
  score<Rows>(pages, queries, any, scores, stride);
  float sums[Rows];
  for (int r = 0; r < Rows; ++r) sums[r] = softmax(a, heads[r], spans[r], scores + r * stride);

  // The tile shares the values that all its rows see, and each row adds its own two ends. Zero
  // weights would not do instead: a masked value may be NaN.
  const auto mix_row = [&](int r, int32_t begin, int32_t end) {
    mix<1>(pages, scores + r * stride, stride, {begin, end}, mixed + r * cache.value_dim);
  };
  std::fill_n(mixed, Rows * cache.value_dim, 0.f);
  for (int r = 0; r < Rows; ++r) mix_row(r, spans[r].begin, std::min(all.begin, spans[r].end));
  mix<Rows>(pages, scores, stride, all, mixed);
  for (int r = 0; r < Rows; ++r) {
    mix_row(r, all.end, spans[r].end);
    float* out = a.out + (tokens[r] * a.heads + heads[r]) * cache.head_dim;
    for (int64_t d = 0; d < cache.head_dim; ++d) out[d] = mixed[r * cache.value_dim + d] / sums[r];
  }
}

// Turns the pairs (x[i * Step], x[i * Step + gap]).
template <int Step>
void rotate(float* x, int64_t gap, const float* cos, const float* sin, int64_t pairs) {
  float* __restrict first = x;
  float* __restrict second = x + gap;
  for (int64_t i = 0; i < pairs; ++i) {
    const float u = first[i * Step], v = second[i * Step];
    first[i * Step] = u * cos[i] - v * sin[i];
    second[i * Step] = v * cos[i] + u * sin[i];
  }
}

}  // namespace

void attention(const AttentionArgs& a) {
  std::vector<Job> jobs;
  for (int64_t s = 0; s < a.sequences; ++s) {
    const int64_t rows = (a.cu_seqlens_q[s + 1] - a.cu_seqlens_q[s]) * (a.heads / a.cache.kv_heads);
    const int64_t tiles = ceil_div(rows, kTileRows);
    for (int64_t kv_head = 0; kv_head < a.cache.kv_heads; ++kv_head) {
      for (int64_t t = 0; t < tiles; ++t) {
        const int64_t first = rows * t / tiles;
        jobs.push_back({s, kv_head, first, rows * (t + 1) / tiles - first});
      }
    }
  }
  parallel_for(jobs.size(), [&](int64_t j) {
    with_constant<kTileRows>(jobs[j].count,
                             [&](auto rows) { attend<decltype(rows)::value>(a, jobs[j]); });
  });
}

void rotate_and_cache(const WriteArgs& a) {
  const Cache& cache = a.cache;
  const int64_t dim = cache.head_dim, width = (a.heads + 2 * cache.kv_heads) * dim;
  parallel_rows(a.tokens, width, [&](int64_t token) {
    float* qkv = a.qkv + token * width;
    if (a.cos_sin) {
      const float* cos = a.cos_sin + a.positions[token] * 2 * a.pairs;
      for (int64_t head = 0; head < a.heads + cache.kv_heads; ++head) {
        if (a.interleaved) {
          rotate<2>(qkv + head * dim, 1, cos, cos + a.pairs, a.pairs);
        } else {
          rotate<1>(qkv + head * dim, a.pairs, cos, cos + a.pairs, a.pairs);
        }
      }
    }
    const int64_t block = a.slot_mapping[token] / kBlockSize;
    const int64_t offset = a.slot_mapping[token] % kBlockSize;
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      const int64_t page = block * cache.kv_heads + head;
      const float* key = qkv + (a.heads + head) * dim;
      for (int64_t d = 0; d < dim; ++d) cache.keys[(page * dim + d) * kBlockSize + offset] = key[d];
      float* value = cache.values + (page * kBlockSize + offset) * cache.value_dim;
      std::fill(std::copy_n(key + cache.kv_heads * dim, dim, value), value + cache.value_dim, 0.f);
    }
  });
}

}  // namespace rollserve
