// Clips, normalises and rotates queries and keys, and writes keys and values to the cache.
#include <algorithm>
#include <cmath>
#include <functional>

#include "functions.h"
#include "kernels.h"
#include "pool.h"

namespace rollserve {
namespace {

// A prompt's rows have left this core's caches by now, so they are prefetched this far ahead.
constexpr int kFloatsAhead = 1024, kTokensAhead = 4;

// Rotates the pairs (x[i * Step], x[i * Step + gap]).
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

void norm_in_place(const NormWeights& weights, float* x, int64_t size) {
  for (int64_t at = 0; weights.weight && at < size; at += weights.width) {
    norm_row(weights, x + at, nullptr, x + at);
  }
}

// Whether all are finite, and would be in bf16.
bool all_finite(const float* x, int64_t count) {
  Vec zero_if_finite{};
  for (int64_t d = 0; d < count; d += kLanes) {
    zero_if_finite += load_first(x + d, count - d) * 2.f * 0.f;
  }
  return reduce(zero_if_finite, std::plus<>()) == 0;
}

// Writes one head of one token. In bf16 it shares each word of its value with another token.
void write(const Cache& cache, int64_t slot, int64_t head, const float* key, const float* value) {
  const int64_t block = slot / kBlockSize, offset = slot % kBlockSize;
  const bool is_finite = all_finite(value, cache.head_dim);
  Word* column = cache.keys(block, head) + offset;
  Word* row = cache.values(block, head) + (offset >> cache.is_bf16) * cache.dim;
  for (int64_t d = 0; d < cache.dim; d += kLanes) {
    const Vec k = is_finite ? load_first(key + d, cache.head_dim - d) : splat(NAN);
    const Vec v = is_finite ? load_first(value + d, cache.head_dim - d) : Vec{};
    if (!cache.is_bf16) {
      for (int i = 0; i < kLanes; ++i) column[(d + i) * kBlockSize] = ((Bits)k)[i];
      store(row + d, v);
      continue;
    }
    const Bits keys = (Bits)(k == k ? round_to_bf16(k) : splat(NAN));
    const Bits pairs = keys >> 16 | swap_lanes<1>(keys);
    for (int i = 0; i < kLanes; i += 2) column[(d + i) / 2 * kBlockSize] = pairs[i];
    const Bits values = (Bits)round_to_bf16(v), old = load<Bits>(row + d);
    store(row + d, offset % 2 ? (old & 0xffff) | values : (old & 0xffff0000) | values >> 16);
  }
}

}  // namespace

void rotate_and_cache(const WriteArgs& a) {
  const Cache& cache = a.cache;
  const int64_t kv_heads = a.only_queries ? 0 : cache.kv_heads;
  const int64_t dim = cache.head_dim, width = (a.heads + 2 * kv_heads) * dim;
  parallel_rows(a.tokens, width, [&](int64_t token) {
    float* qkv = a.qkv + token * width;
    for (int64_t i = 0; a.clip && i < width; ++i) qkv[i] = std::clamp(qkv[i], -a.clip, a.clip);
    norm_in_place(a.query_norm, qkv, a.heads * dim);
    norm_in_place(a.key_norm, qkv + a.heads * dim, kv_heads * dim);
    norm_in_place(a.value_norm, qkv + (a.heads + kv_heads) * dim, kv_heads * dim);
    for (int64_t head = 0; a.cos_sin && head < a.heads + kv_heads; ++head) {
      const float* cos = a.cos_sin + a.rope_rows[token] * 2 * a.pairs;
      prefetch_array<prefetch_to_write>(qkv + head * dim + kFloatsAhead, dim);
      if (a.interleaved) {
        rotate<2>(qkv + head * dim, 1, cos, cos + a.pairs, a.pairs);
      } else {
        rotate<1>(qkv + head * dim, a.pairs, cos, cos + a.pairs, a.pairs);
      }
    }
  });
  // By head, so that no two threads write to one word, or to one line of the keys.
  if (a.only_queries) return;
  parallel_rows(cache.kv_heads, 2 * a.tokens * dim, [&](int64_t head) {
    for (int64_t token = 0; token < a.tokens; ++token) {
      const float* key = a.qkv + token * width + (a.heads + head) * dim;
      if (token + kTokensAhead < a.tokens) {
        prefetch_array<prefetch_to_l1>(key + kTokensAhead * width, dim);
        prefetch_array<prefetch_to_l1>(key + kTokensAhead * width + cache.kv_heads * dim, dim);
      }
      if (a.slot_mapping[token] % kBlockSize == 0 && token + kBlockSize < a.tokens) {
        const int64_t next_block = a.slot_mapping[token + kBlockSize] / kBlockSize;
        prefetch_array<prefetch_to_write>(cache.keys(next_block, head), 2 * cache.half_page());
      }
      write(cache, a.slot_mapping[token], head, key, key + cache.kv_heads * dim);
    }
  });
}

}  // namespace rollserve
