// The linear kernel over 8-bit and 4-bit weights, with integer dot products.
//
// Activations become 16-bit integers, with one scale for each row. That leaves room for the
// outliers that 8 bits need group scales for, and only with VNNI would 8 bits multiply faster.
// Sums within a group are exact, and groups are added in order, so batch mates change nothing.
#include <vector>

#include "panels.h"

namespace rollserve {
namespace {

constexpr int kStepBytes = sizeof(Shorts);

template <int Width>
struct Integers {
  static constexpr int kPairsPerStep = 8 / Width;
  static constexpr int kSteps = kGroupSize / 2 / kPairsPerStep;
  static constexpr int kGroupBytes = (1 + kSteps) * kStepBytes;

  // Both vectors' weights at one pair of depths, each in a lane's two halves.
  static ALWAYS_INLINE void widen(const char* group, int step, int pair, Shorts* w) {
    const Shorts words = load<Shorts>(group + (1 + step) * kStepBytes);
    UNROLL for (int v = 0; v < 2; ++v) w[v] =
        (words << (16 - Width * (2 * pair + v + 1))) >> (16 - Width);
  }
};

template <class F>
void with_format(Format format, F f) {
  return format == Format::kInt8 ? f(Integers<8>{}) : f(Integers<4>{});
}

// A tile's rows lie together as [groups, rows, kGroupSize], so that one pointer walks them all.
struct Activations {
  int16_t* levels;  // padded with zeros to whole groups
  float* scales;    // [rows]
  int64_t groups;

  int16_t* tile(int64_t first_row) const { return levels + first_row * groups * kGroupSize; }
};

float quantize_row(const float* x, int64_t depth, int16_t* levels, int64_t tile_rows) {
  Vec top{}, zero_if_finite{};
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Vec v = load_first(x + k, depth - k), size = v < 0.f ? -v : v;
    top = max(size, top);
    zero_if_finite += v * 0.f;
  }
  const float largest = std::max(max_lane(top), 1e-30f);
  typedef int16_t Narrow __attribute__((vector_size(2 * kLanes)));
  for (int64_t k = 0; k < ceil_div(depth, kGroupSize) * kGroupSize; k += kLanes) {
    const Vec rounded = load_first(x + k, depth - k) * (INT16_MAX / largest) + kRounder;
    const Narrow narrow = __builtin_convertvector((Ints)rounded, Narrow);
    std::memcpy(levels + k / kGroupSize * kGroupSize * tile_rows + k % kGroupSize, &narrow,
                sizeof narrow);
  }
  return largest / INT16_MAX + sum_lanes(zero_if_finite);  // so that a NaN reaches the output
}

// Adds one group of one panel to the sums.
template <class W, int Rows>
ALWAYS_INLINE void add_group(const int16_t* levels, const char* group, const char* coming,
                             int64_t pace, Vec (&sums)[Rows][2]) {
  Ints dots[Rows][2] = {};
  // Unrolled, this outgrows the cache of decoded instructions: 14% slower on Ice Lake.
  NO_UNROLL for (int step = 0; step < W::kSteps; ++step) {
    prefetch(coming + step * pace);
    UNROLL for (int pair = 0; pair < W::kPairsPerStep; ++pair) {
      const int k = 2 * (step * W::kPairsPerStep + pair);
      Shorts w[2];
      W::widen(group, step, pair, w);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Shorts both = (Shorts)(load<int32_t>(levels + r * kGroupSize + k) + Ints{});
        UNROLL for (int v = 0; v < 2; ++v) pin(dots[r][v] = dot_pairs(both, w[v], dots[r][v]));
      }
    }
  }
  Vec scales[2];
  widen_bf16(group, scales);
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < 2; ++v) {
      sums[r][v] = fma(__builtin_convertvector(dots[r][v], Vec), scales[v], sums[r][v]);
    }
  }
}

template <class W, int Rows, int NumPanels>
NO_INLINE void multiply(const LinearArgs& a, const Activations& x, int64_t row, int64_t panel,
                        Prefetch fetch) {
  const int64_t panel_bytes = a.weight.panel_bytes;
  const char* group = panel_start(a.weight, panel);
  const char* coming = group + fetch.ahead;
  const int16_t* levels = x.tile(row);
  Vec sums[NumPanels][Rows][2] = {};
  for (int64_t left = x.groups; left > 0; --left) {
    NO_UNROLL for (int p = 0; p < NumPanels; ++p) {
      add_group<W>(levels, group + p * panel_bytes, coming + p * panel_bytes, fetch.pace, sums[p]);
      // The sums wait in memory, and leave the registers to the next group.
      asm volatile("" ::"r"(sums) : "memory");
    }
    group += W::kGroupBytes;
    coming += (1 + W::kSteps) * fetch.pace;
    levels += Rows * kGroupSize;
  }
  for (int r = 0; r < Rows; ++r) {
    const float scale = x.scales[row + r];
    for (int p = 0; p < NumPanels; ++p) {
      epilogue(a, row + r, panel + p, sums[p][r][0] * scale, sums[p][r][1] * scale);
    }
  }
}

}  // namespace

void linear_int(const LinearArgs& a) {
  const int64_t depth = a.weight.depth, groups = ceil_div(depth, kGroupSize);
  thread_local std::vector<int16_t> levels;
  thread_local std::vector<float> scales;
  levels.resize(std::max<size_t>(levels.size(), a.rows * groups * kGroupSize));
  scales.resize(a.rows);
  const Activations x{levels.data(), scales.data(), groups};
  const Split tiles(a.rows, kTileRows);
  parallel_rows(tiles.count, kTileRows * depth, [&](int64_t t) {
    const int64_t first = tiles.start(t), rows = tiles.size(t);
    for (int64_t r = 0; r < rows; ++r) {
      x.scales[first + r] =
          quantize_row(a.x + (first + r) * depth, depth, x.tile(first) + r * kGroupSize, rows);
    }
  });
  with_format(a.weight.format, [&](auto format) {
    multiply_all(a, [&](auto rows, auto panels, auto... where) {
      multiply<decltype(format), decltype(rows)::value, decltype(panels)::value>(a, x, where...);
    });
  });
}

void embed_int(const Panels& weight, int32_t id, float* out) {
  with_format(weight.format, [&](auto format) {
    using W = decltype(format);
    const int vector = id % kPanelWidth / kLanes, lane = id % kLanes;
    for (int64_t k = 0; k < weight.depth; ++k) {
      const char* group = panel_start(weight, id / kPanelWidth) + k / kGroupSize * W::kGroupBytes;
      const int pair = k % kGroupSize / 2;
      Vec scales[2];
      Shorts w[2];
      widen_bf16(group, scales);
      W::widen(group, pair / W::kPairsPerStep, pair % W::kPairsPerStep, w);
      out[k] = w[vector][2 * lane + k % 2] * scales[vector][lane];
    }
  });
}

}  // namespace rollserve
