// out = activation(x W^T + bias) + residual, over weights packed in panels.
#include <algorithm>

#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "simd.h"

namespace rollserve {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kCacheLine = 64;

// Tuned on an AMD EPYC (Zen 4, 1 MiB of L2 a core).
constexpr int64_t kRowsPerBlock = 96;     // their activations stay in L2 while the weights pass
constexpr int64_t kPrefetchBytes = 2048;  // how far a lone tile reads ahead
constexpr int64_t kJobsPerThread = 4;

// Each format widens one step of a panel into its two vectors.
struct Fp32 {
  static constexpr int kStepBytes = 4 * kPanelWidth;
  static ALWAYS_INLINE void widen(const char* step, Vec* w) {
    w[0] = load(step);
    w[1] = load(step + kStepBytes / 2);
  }
};

struct Fp16 {
  static constexpr int kStepBytes = 2 * kPanelWidth;
  static ALWAYS_INLINE void widen(const char* step, Vec* w) {
    w[0] = load_fp16(step);
    w[1] = load_fp16(step + kStepBytes / 2);
  }
};

struct Bf16 {
  static constexpr int kStepBytes = 2 * kPanelWidth;
  static ALWAYS_INLINE void widen(const char* step, Vec* w) {
    const Bits pairs = load<Bits>(step);
    w[0] = (Vec)(pairs << 16);
    w[1] = (Vec)(pairs & 0xffff0000);
  }
};

template <class F>
void with_format(Format format, F f) {
  if (format == Format::kFp32) return f(Fp32{});
  if (format == Format::kFp16) return f(Fp16{});
  return f(Bf16{});
}

template <class W>
const char* panel_start(const Panels& weight, int64_t panel) {
  return static_cast<const char*>(weight.data) + panel * weight.depth * W::kStepBytes;
}

// Turns one row's sums over one panel into outputs.
void epilogue(const LinearArgs& a, int64_t row, int64_t panel, Vec first, Vec second) {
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

template <class W, int Rows, int NumPanels>
void multiply(const LinearArgs& a, int64_t row, int64_t panel, Prefetch prefetch) {
  const int64_t depth = a.weight.depth, panel_bytes = depth * W::kStepBytes;
  const char* weights = panel_start<W>(a.weight, panel);
  Vec sums[Rows][2 * NumPanels] = {};
  tile(sums, a.x + row * depth, depth, depth, [&](int64_t k, Vec* w) {
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      const char* start = weights + p * panel_bytes;
      UNROLL for (int line = 0; line < W::kStepBytes; line += kCacheLine) {
        __builtin_prefetch(start + prefetch.ahead + k * prefetch.pace + line, 0, 2);
      }
      W::widen(start + k * W::kStepBytes, w + 2 * p);
    }
  });
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      epilogue(a, row + r, panel + p, sums[r][2 * p], sums[r][2 * p + 1]);
    }
  }
}

// Rows [row, row + rows) by panels [first, last), in tiles of up to MaxRows by MaxPanels.
template <class W, int MaxRows, int MaxPanels>
void multiply_block(const LinearArgs& a, int64_t row, int64_t rows, int64_t first, int64_t last) {
  const int64_t tiles = ceil_div(rows, MaxRows), panel_bytes = a.weight.depth * W::kStepBytes;
  for (int64_t panel = first; panel < last; panel += MaxPanels) {
    for (int64_t t = 0; t < tiles; ++t) {
      // Only the first tile waits for memory, so each fetches its share of the next panels.
      const Prefetch prefetch = tiles == 1
                                    ? Prefetch{kPrefetchBytes, W::kStepBytes}
                                    : Prefetch{MaxPanels * panel_bytes + t * panel_bytes / tiles,
                                               ceil_div(W::kStepBytes, tiles)};
      const int64_t begin = rows * t / tiles, end = rows * (t + 1) / tiles;
      with_constant<MaxRows>(end - begin, [&](auto tile_rows) {
        with_constant<MaxPanels>(last - panel, [&](auto tile_panels) {
          multiply<W, decltype(tile_rows)::value, decltype(tile_panels)::value>(a, row + begin,
                                                                                panel, prefetch);
        });
      });
    }
  }
}

template <class W, int MaxRows, int MaxPanels>
void multiply_all(const LinearArgs& a) {
  const int64_t blocks = ceil_div(a.rows, kRowsPerBlock);
  const int64_t groups = ceil_div(a.weight.count, MaxPanels);
  const int64_t slices = std::min(groups, kJobsPerThread * num_threads());
  parallel_for(blocks * slices, [&](int64_t job) {
    const int64_t block = job / slices, slice = job % slices;
    const int64_t begin = a.rows * block / blocks, end = a.rows * (block + 1) / blocks;
    multiply_block<W, MaxRows, MaxPanels>(
        a, begin, end - begin, groups * slice / slices * MaxPanels,
        std::min(groups * (slice + 1) / slices * MaxPanels, a.weight.count));
  });
}

}  // namespace

void linear(const LinearArgs& a) {
  with_format(a.weight.format, [&](auto format) {
    using W = decltype(format);
    // A single row has too few sums of its own to hide the latency of their additions.
    if (a.rows == 1) return multiply_all<W, 1, (kLanes == 16 ? 2 : 4)>(a);
    multiply_all<W, kTileRows, kTileVecs / 2>(a);
  });
}

void embed(const Panels& weight, const int32_t* ids, int64_t count, float* out) {
  with_format(weight.format, [&](auto format) {
    using W = decltype(format);
    parallel_rows(count, weight.depth, [&](int64_t row) {
      const char* panel = panel_start<W>(weight, ids[row] / kPanelWidth);
      const int column = ids[row] % kPanelWidth;
      for (int64_t k = 0; k < weight.depth; ++k) {
        Vec w[2];
        W::widen(panel + k * W::kStepBytes, w);
        out[row * weight.depth + k] = w[column / kLanes][column % kLanes];
      }
    });
  });
}

}  // namespace rollserve
