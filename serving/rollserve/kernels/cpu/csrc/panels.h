// What the linear kernels share, whatever their weights: the order of the work, and the epilogue.
#pragma once

#include <algorithm>

#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "simd.h"

namespace rollserve {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kCacheLine = 64;

// Tuned on an AMD EPYC (Zen 4, 1 MiB of L2 a core).
constexpr int64_t kRowsPerBlock = 96;     // their activations stay in L2 while the weights pass
constexpr int64_t kPrefetchBytes = 2048;  // how far a lone tile reads ahead

inline const char* panel_start(const Panels& weight, int64_t panel) {
  return static_cast<const char*>(weight.data) + panel * weight.panel_bytes;
}

// Two vectors of bf16, interleaved.
ALWAYS_INLINE void widen_bf16(const char* step, Vec* w) {
  const Bits pairs = load<Bits>(step);
  w[0] = (Vec)(pairs << 16);
  w[1] = (Vec)(pairs & 0xffff0000);
}

// Turns one row's sums over one panel into outputs.
inline void epilogue(const LinearArgs& a, int64_t row, int64_t panel, Vec first, Vec second) {
  const auto put = [&](int64_t column, Vec y) {
    const int64_t at = row * a.width + column, count = a.width - column;
    if (a.residual) y += load_first(a.residual + at, count);
    store_first(a.out + at, y, count);
  };
  if (a.bias) {
    first += load(a.bias + panel * kPanelWidth);
    second += load(a.bias + panel * kPanelWidth + kLanes);
  }
  if (a.gated) return put(panel * kLanes, activate(first, a.activation) * second);
  put(panel * kPanelWidth, activate(first, a.activation));
  put(panel * kPanelWidth + kLanes, activate(second, a.activation));
}

// Where a tile prefetches: `ahead` bytes past each panel's start, and `pace` more at every step.
struct Prefetch {
  int64_t ahead, pace;
};

// Calls multiply(rows, panels, first row, first panel, prefetch) for tiles that cover the output.
// A job is one block of rows by one tile's width of panels.
template <int MaxRows, int MaxPanels, class Multiply>
void multiply_all(const LinearArgs& a, const Multiply& multiply) {
  const Panels& weight = a.weight;
  const int64_t blocks = ceil_div(a.rows, kRowsPerBlock), bytes = weight.panel_bytes;
  const int64_t columns = ceil_div(weight.count, MaxPanels);
  parallel_for(blocks * columns, [&](int64_t job) {
    const int64_t block = job / columns, panel = job % columns * MaxPanels;
    const int64_t row = a.rows * block / blocks, rows = a.rows * (block + 1) / blocks - row;
    const int64_t tiles = ceil_div(rows, MaxRows);
    for (int64_t t = 0; t < tiles; ++t) {
      // Only the first tile waits for memory, so each fetches its share of the next panels.
      const Prefetch ahead = tiles == 1 ? Prefetch{kPrefetchBytes, weight.step_bytes}
                                        : Prefetch{MaxPanels * bytes + t * bytes / tiles,
                                                   ceil_div(weight.step_bytes, tiles)};
      const int64_t begin = rows * t / tiles, end = rows * (t + 1) / tiles;
      with_constant<MaxRows>(end - begin, [&](auto tile_rows) {
        with_constant<MaxPanels>(weight.count - panel, [&](auto tile_panels) {
          multiply(tile_rows, tile_panels, row + begin, panel, ahead);
        });
      });
    }
  });
}

// In linear_int.cpp.
void linear_int(const LinearArgs& args);
void embed_int(const Panels& weight, int32_t id, float* out);

}  // namespace rollserve
