// Attention's two products, queries by keys and weights by values, for one tile of queries.
#pragma once

#include "amx.h"
#include "attention_pages.h"
#include "dot.h"

namespace rollserve {

constexpr int kTileVecs = kRegisters / 8, kTileKeys = kTileVecs * kLanes;
// With 32 registers, many queries get one tile of this width. Memory would stand idle during the
// second of two wide ones.
constexpr int kNarrowTileVecs = 2;
static_assert(kBlockSize % kLanes == 0, "a vector of keys must lie within one block");
static_assert(kSegment % kTileKeys == 0 && kSegment % kBlockSize == 0);

// A query's scores in one segment, by position % kSegment. The softmax replaces them with its
// weights, which in bf16 fill only the first half.
using Scores = float[kSegment];

// A kind of products has these, for up to kRows queries whose words are `cache.dim` apart:
//
//   score  scores[r][position] = queries[r] . key, for the whole tiles of keys that cover `span`.
//   mix    out[r] = the sum of weights[r][position] * value, over the words that cover `span`.
template <class Dot>
struct VectorProducts {
  static constexpr int kRows = kTileSums / kNarrowTileVecs, kPerWord = Dot::kPerWord;

  static void prepare(int64_t) {}

  static void score(const Pages& pages, const Word* queries, int64_t rows, Span span,
                    Prefetcher& ahead, Scores* scores) {
    with_constant<kRows>(rows, [&](auto rows) {
      score_rows<decltype(rows)::value>(pages, queries, span, ahead, scores);
    });
  }

  static void mix(const Pages& pages, const Scores* weights, int64_t rows, Span span,
                  Prefetcher& ahead, float* out) {
    with_constant<kRows>(rows, [&](auto rows) {
      constexpr int kVecs = most_vecs(decltype(rows)::value);
      for (int64_t d = 0; d < pages.cache.dim; d += kVecs * kLanes) {
        with_constant<kVecs>((pages.cache.dim - d) / kLanes, [&](auto vecs) {
          mix_columns<decltype(rows)::value, decltype(vecs)::value>(
              pages, weights, span.widened_to(kPerWord), d, ahead, out);
        });
      }
    });
  }

 private:
  static constexpr int most_vecs(int rows) {
    return rows * kTileVecs > kTileSums ? kNarrowTileVecs : kTileVecs;
  }

  template <int Rows>
  static void score_rows(const Pages& pages, const Word* queries, Span span, Prefetcher& ahead,
                         Scores* scores) {
    constexpr int kVecs = most_vecs(Rows), kKeys = kVecs * kLanes;
    const int64_t dim = pages.cache.dim;
    for (int32_t at = span.widened_to(kKeys).begin; at < span.end; at += kKeys) {
      const Word* keys[kVecs];
      UNROLL for (int v = 0; v < kVecs; ++v) {
        const int32_t position = at + v * kLanes;
        keys[v] = pages.keys(position) + position % kBlockSize;
      }
      Vec sums[Rows][kVecs] = {};
      tile<Dot>(sums, queries, dim, dim / kPerWord, [&](int64_t d, Bits* k) {
        ahead.advance(kVecs);
        UNROLL for (int v = 0; v < kVecs; ++v) k[v] = load<Bits>(keys[v] + d * kBlockSize);
      });
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kVecs; ++v) {
          store(scores[r] + at % kSegment + v * kLanes, sums[r][v]);
        }
      }
    }
  }

  template <int Rows, int Vecs>
  static void mix_columns(const Pages& pages, const Scores* weights, Span span, int64_t d,
                          Prefetcher& ahead, float* out) {
    const int64_t dim = pages.cache.dim;
    Vec sums[Rows][Vecs] = {};
    for (int32_t at = span.begin, count; at < span.end; at += count) {
      count = std::min(kBlockSize - at % kBlockSize, span.end - at);
      const Word* values = pages.values(at) + at % kBlockSize / kPerWord * dim + d;
      const Word* words = reinterpret_cast<const Word*>(weights) + at % kSegment / kPerWord;
      tile<Dot>(sums, words, kSegment, count / kPerWord, [&](int64_t t, Bits* value) {
        ahead.advance(Vecs);
        UNROLL for (int v = 0; v < Vecs; ++v) value[v] = load<Bits>(values + t * dim + v * kLanes);
      });
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vecs; ++v) store(out + r * dim + d + v * kLanes, sums[r][v]);
    }
  }
};

#if HAS_AMX
// An instruction takes 16 dimensions of a block's keys, or 16 columns of its values. It always
// computes the number of rows that `prepare` was given, so the buffers must have that many.
struct AmxProducts {
  static constexpr int kRows = amx::kMaxRows, kPerWord = 2, kWords = kBlockSize / kPerWord;

  static void prepare(int64_t rows) { amx::configure(rows, kWords); }

  static void score(const Pages& pages, const Word* queries, int64_t, Span span, Prefetcher& ahead,
                    Scores* scores) {
    const int64_t dim = pages.cache.dim;
    for (int32_t at = span.widened_to(kTileKeys).begin; at < span.end; at += kTileKeys) {
      const Word* keys[kTileVecs];
      for (int v = 0; v < kTileVecs; ++v) {
        keys[v] = pages.keys(at + v * kBlockSize);
      }
      amx::for_tiles<kTileVecs>([](auto v) { amx::zero<decltype(v)::value>(); });
      for (int64_t word = 0; word < dim / kPerWord; word += kWords) {
        amx::load<amx::kA0>(queries + word, dim * sizeof(Word));
        amx::for_tiles<kTileVecs>([&](auto v) {
          ahead.advance(kWords);
          add<decltype(v)::value>(keys[v] + word * kBlockSize, kBlockSize * sizeof(Word));
        });
      }
      amx::for_tiles<kTileVecs>([&](auto v) {
        amx::store<decltype(v)::value>(*scores + at % kSegment + v * kLanes, sizeof(Scores));
      });
    }
  }

  static void mix(const Pages& pages, const Scores* weights, int64_t, Span span, Prefetcher& ahead,
                  float* out) {
    const int64_t dim = pages.cache.dim, stride = dim * sizeof(Word);
    for (int64_t d = 0; d < dim; d += kTileKeys) {
      with_constant<kTileVecs>((dim - d) / kLanes, [&](auto vecs) {
        constexpr int kVecs = decltype(vecs)::value;
        amx::for_tiles<kVecs>([](auto v) { amx::zero<decltype(v)::value>(); });
        for (int32_t at = span.widened_to(kBlockSize).begin; at < span.end; at += kBlockSize) {
          const Word* values = pages.values(at) + d;
          amx::load<amx::kA0>(*weights + at % kSegment / kPerWord, sizeof(Scores));
          amx::for_tiles<kVecs>([&](auto v) {
            ahead.advance(kWords);
            add<decltype(v)::value>(values + v * kLanes, stride);
          });
        }
        amx::for_tiles<kVecs>(
            [&](auto v) { amx::store<decltype(v)::value>(out + d + v * kLanes, stride); });
      });
    }
  }

 private:
  template <int Sums>
  static ALWAYS_INLINE void add(const Word* b, int64_t stride) {
    amx::load<amx::kB0 + Sums % 2>(b, stride);
    amx::add_bf16<Sums, amx::kA0, amx::kB0 + Sums % 2>();
  }
};
#endif

}  // namespace rollserve
