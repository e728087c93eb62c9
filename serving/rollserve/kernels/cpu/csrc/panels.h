// What the linear kernels share, whatever their weights: the order of the work, and the epilogue.
#pragma once

#include <algorithm>

#include "dot.h"
#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "rounded_rows.h"

namespace rollserve {

constexpr int kPanelWidth = 2 * kLanes;

// Tuned on AMD's Zen 3 and Zen 5, and Intel's Ice Lake.
constexpr int kTileRows = kTileSums / 2;  // on one panel, so that a weight is widened seldom
// Their activations stay in the caches while the weights pass.
constexpr int64_t kRowsPerBlock = FOR_ZEN_4_AND_LATER ? 144 : 96;

inline const char* panel_start(const Panels& weight, int64_t panel) {
  return static_cast<const char*>(weight.data) + panel * weight.panel_bytes;
}

// The first or the second bf16 of each lane.
ALWAYS_INLINE Vec widen_bf16(const char* words, int half) {
  const Bits pairs = load<Bits>(words);
  return (Vec)(half ? pairs & 0xffff0000 : pairs << 16);
}

using PanelRow = Vec[2];  // one row's sums over one panel

// Turns some rows' sums into outputs. It overwrites `sums`.
void epilogue(const LinearArgs& a, int64_t row, int64_t rows, int64_t panel, PanelRow* sums);

// The same for a tile, whose sums are copied so that they can stay in registers until now.
template <int Rows, int Vecs>
ALWAYS_INLINE void epilogue(const LinearArgs& a, int64_t row, int64_t panel,
                            const Vec (&sums)[Rows][Vecs]) {
  UNROLL for (int p = 0; p < Vecs / 2; ++p) {
    PanelRow own[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) own[r][0] = sums[r][2 * p],
                                          own[r][1] = sums[r][2 * p + 1];
    epilogue(a, row, Rows, panel + p, own);
  }
}

// Fetches what the epilogue will write and read, which the other cores' caches often hold. It must
// be inlined: GCC drops the calls of a function that only prefetches.
ALWAYS_INLINE void prefetch_outputs(const LinearArgs& a, int64_t row, int64_t rows, int64_t panel) {
  const int64_t count = a.gated ? kLanes : kPanelWidth;
  if (const RoundedRows* out = a.rounded_out) {
    const int64_t bytes = kLanes / kCompressedSlab * out->slab_stride();
    return prefetch_array<prefetch_to_write>(out->row(row) + panel * bytes, bytes);
  }
  for (int64_t at = row * a.width + panel * count; rows > 0; --rows, at += a.width) {
    prefetch_array<prefetch_to_write>(a.out + at, count);
    if (a.residual) prefetch_array<prefetch_to_l1>(a.residual + at, count);
  }
}

// Where a tile prefetches: `ahead` bytes past a panel's start, and then 1 / `among` of a byte more
// for each that it reads.
struct Prefetch {
  int64_t ahead, among;
  bool is_first = true;  // of the `among` tiles that one thread runs in turn on the same panel

  static ALWAYS_INLINE void line(const char* address) { prefetch(address); }
};

// For a lone tile on Zen 4 and later. It makes Zen 5 read 5% faster. Non-temporal lines are the
// first to leave L2, so they would not last for a second tile.
struct NonTemporalPrefetch : Prefetch {
  // The more arithmetic there is between its reads, the longer a lead it needs. Half as much
  // again is slower, probably because the activations push its lines out of L1.
  explicit NonTemporalPrefetch(int64_t rows) : Prefetch{4096 + 512 * rows, 1} {}

  static ALWAYS_INLINE void line(const char* address) { prefetch_non_temporal(address); }
};

// Zen 3 and Ice Lake read memory faster in several streams than in one. Zen 5 is fastest with one,
// prefetched far ahead.
constexpr bool kOneStream = FOR_ZEN_4_AND_LATER;
constexpr int64_t kPrefetchAhead = kOneStream ? 12 << 10 : 1 << 10;  // in bytes

// A tile of few rows has registers to spare for several panels, each of which is a stream.
constexpr int most_panels(int64_t rows) {
  return kOneStream || rows > kTileSums / 4 ? 1 : rows > kTileSums / 10 ? 2 : 4;
}

// Returns as many as `most`, unless jobs that large would leave threads waiting for the last.
inline int64_t panels_per_job(int64_t panels, int64_t most) {
  const auto longest_share = [&](int64_t each) {
    return ceil_div(panels, each * num_threads()) * each;
  };
  while (8 * longest_share(most) > 9 * longest_share(1)) --most;
  return most;
}

// Calls multiply(rows, panels, first row, first panel, prefetch) for tiles that cover the output,
// whose rows are Split(a.rows, kTileRows). A job is a block of such tiles, on the same panels.
template <class Multiply>
void multiply_all(const LinearArgs& a, const Multiply& multiply) {
  const int64_t base = a.first_panel(), panels = a.num_panels(), bytes = a.weight.panel_bytes;
  if (a.rows > 0 && most_panels(a.rows) > 1) {
    const int64_t each = panels_per_job(panels, most_panels(a.rows));
    return parallel_for(ceil_div(panels, each), [&](int64_t job) {
      with_constant<kTileSums / 4>(a.rows, [&](auto rows) {
        const int64_t count = std::min(each, panels - job * each);
        with_constant<most_panels(decltype(rows)::value)>(count, [&](auto count) {
          multiply(rows, count, 0, base + job * each, Prefetch{kPrefetchAhead, 1});
        });
      });
    });
  }
  if constexpr (kOneStream) {
    if (a.rows > 0 && a.rows <= kTileRows) {
      return parallel_for(panels, [&](int64_t job) {
        prefetch_outputs(a, 0, a.rows, base + job);
        with_constant<kTileRows>(a.rows, [&](auto rows) {
          multiply(rows, std::integral_constant<int, 1>{}, 0, base + job,
                   NonTemporalPrefetch(rows));
        });
      });
    }
  }
  const Split tiles(a.rows, kTileRows), blocks(tiles.count, kRowsPerBlock / kTileRows);
  parallel_for(blocks.count * panels, [&](int64_t job) {
    const int64_t first = blocks.start(job / panels), count = blocks.size(job / panels);
    for (int64_t t = 0; t < count; ++t) {
      // Only the first tile waits for memory, so each fetches its share of the next panel. With one
      // stream, the first fetches the last share of its own, since two long panels overflow L2.
      const int64_t lead = kOneStream ? kPrefetchAhead + bytes - bytes / count : bytes;
      const int64_t ahead = lead + t * bytes / count;
      const Prefetch share{ahead, count, t == 0};
      prefetch_outputs(a, tiles.start(first + t), tiles.size(first + t), base + job % panels);
      with_constant<kTileRows>(tiles.size(first + t), [&](auto rows) {
        multiply(rows, std::integral_constant<int, 1>{}, tiles.start(first + t),
                 base + job % panels, share);
      });
    }
  });
}

void linear_bf16(const LinearArgs& args);
void linear_compressed(const LinearArgs& args);
void linear_quantized(const LinearArgs& args);
void embed_compressed(const Panels& weight, int32_t id, float* out);
void embed_quantized(const Panels& weight, int32_t id, float* out);

// With rows in tiles of up to 16.
void multiply_bf16_on_amx(const LinearArgs& args, const RoundedRows& x);

}  // namespace rollserve
