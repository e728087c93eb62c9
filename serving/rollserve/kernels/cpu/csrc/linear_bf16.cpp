// The linear kernel with bf16 products and fp32 sums. Activations are rounded once, beforehand.
#include "amx.h"
#include "compressed.h"
#include "panels.h"

#if HAS_BF16_DOT
namespace rollserve {
namespace {

constexpr int kSlabWords = kBf16Slab / 2;

// Rounds the activations into slabs of this many depths. A job is a run of one tile's depths, so
// that no two threads write to one cache line.
template <int Slab>
RoundedRows round_rows(const LinearArgs& a, int64_t tile_rows) {
  constexpr int kRun = 512, kStep = 2 * kLanes, kDepthsAhead = 128;
  const int64_t depth = a.weight.depth, padded = round_up(depth, kBf16Slab);
  const RoundedRows rounded(Split(a.rows, tile_rows), padded / Slab, 2 * Slab, rounded_inputs);
  const Split& tiles = rounded.tiles;
  const int64_t runs = ceil_div(padded, kRun), stride = rounded.slab_stride();
  parallel_rows(tiles.count * runs, tiles.length * kRun, [&](int64_t job) {
    const int64_t first = tiles.start(job / runs), rows = tiles.size(job / runs);
    const int64_t begin = job % runs * kRun, end = std::min(begin + kRun, padded);
    char* tile = rounded.row(first);
    for (int64_t k = begin; k < end; k += kStep) {
      // The CPU does not foresee so many short streams.
      prefetch_array<prefetch_to_write>(tile + (k + kDepthsAhead) / Slab * stride,
                                        2 * kStep * rows);
      for (int64_t r = 0; r < rows; ++r) {
        const float* x = a.x + (first + r) * depth + k;
        prefetch_array<prefetch_to_l1>(x + kDepthsAhead, kStep);
        const Bits words =
            Bf16Dot::round(load_first(x, depth - k), load_first(x + kLanes, depth - k - kLanes));
        char* to = tile + k / Slab * stride + (r * Slab + k % Slab) * 2;
        RoundedRows::store_across<2 * Slab>(to, stride, words);
      }
    }
  });
  return rounded;
}

template <int Rows, int NumPanels, class Fetch>
NO_INLINE void multiply(const LinearArgs& a, const RoundedRows& x, int64_t row, int64_t panel,
                        Fetch fetch) {
  constexpr int kPairBytes = 2 * sizeof(Bits);
  const int64_t panel_bytes = a.weight.panel_bytes, pace = ceil_div(kPairBytes, fetch.among);
  const char* weights = panel_start(a.weight, panel);
  const char* coming = weights + fetch.ahead;
  const char* slab = x.row(row);
  Vec sums[Rows][2 * NumPanels] = {};
  for (int64_t left = x.slabs; left > 0; --left, slab += x.slab_stride()) {
    const Word* words = reinterpret_cast<const Word*>(slab);
    tile<Bf16Dot>(sums, words, kSlabWords, kSlabWords, [&](int64_t k, Bits* w) {
      UNROLL for (int v = 0; v < 2 * NumPanels; ++v) {
        const int64_t offset = v / 2 * panel_bytes + v % 2 * sizeof(Bits);
        if ((kOneStream || Rows > 1) && v % 2 * sizeof(Bits) % kCacheLine == 0)
          fetch.line(coming + offset + k * pace);
        w[v] = load<Bits>(weights + offset + k * kPairBytes);
      }
    });
    weights += kSlabWords * kPairBytes;
    coming += kSlabWords * pace;
  }
  epilogue(a, row, panel, sums);
}

#if COMPRESSES_BF16
// As `multiply`, on one panel. Each tile decodes it anew, which costs less than keeping a copy.
template <int Rows, class Fetch>
NO_INLINE void multiply_compressed(const LinearArgs& a, const RoundedRows& x, int64_t row,
                                   int64_t panel, Fetch fetch) {
  using namespace compressed;
  Reader reader(a.weight, panel);
  const int64_t groups = a.weight.depth / kCompressedSlab;
  // The panel's header and escapes are prefetched too, so this goes a little faster than its reads.
  const int64_t pace = ceil_div(a.weight.panel_bytes, groups * fetch.among);
  const char* coming = panel_start(a.weight, panel) + fetch.ahead;
  const char* slab = x.row(row);
  Vec sums[Rows][2] = {};
  NO_UNROLL for (int32_t group = 0; group < groups; ++group) {
    UNROLL for (size_t line = 0; line < sizeof(Group); line += kCacheLine) {
      fetch.line(coming + line);
    }
    Octets high[2];
    reader.high_bytes(group, high);
    const Word* words = reinterpret_cast<const Word*>(slab);
    tile<Bf16Dot, 2>(sums, words, kCompressedSlab / 2,
                     [&](int64_t pair, Bits(&w)[2]) { reader.words(group, pair, high[pair], w); });
    slab += x.slab_stride();
    coming += pace;
  }
  epilogue(a, row, panel, sums);
}

void multiply_all_compressed(const LinearArgs& a, const RoundedRows& x) {
  multiply_all(a, [&](auto rows, auto panels, auto... where) {
    static_assert(decltype(panels)::value == 1);
    multiply_compressed<decltype(rows)::value>(a, x, where...);
  });
}
#endif

}  // namespace

void linear_bf16(const LinearArgs& a) {
#if HAS_AMX
  // Even for one row, since AMX and the vector instruction round their sums differently.
  multiply_bf16_on_amx(a, round_rows<kBf16Slab>(a, amx::kMaxRows));
#else
#if COMPRESSES_BF16
  if (a.weight.format == Format::kCompressed) {
    return multiply_all_compressed(a, round_rows<kCompressedSlab>(a, kTileRows));
  }
#endif
  const RoundedRows x = round_rows<kBf16Slab>(a, kTileRows);
  multiply_all(a, [&](auto rows, auto panels, auto... where) {
    multiply<decltype(rows)::value, decltype(panels)::value>(a, x, where...);
  });
#endif
}

#if FOR_ZEN_4_AND_LATER
void fused_mlp(LinearArgs up, const LinearArgs& down) {
  thread_local Scratch scratch;
  const RoundedRows hidden(Split(up.rows, kTileRows), up.width / kCompressedSlab,
                           2 * kCompressedSlab, scratch);
  up.rounded_out = &hidden;
  multiply_all_compressed(up, round_rows<kCompressedSlab>(up, kTileRows));
  multiply_all_compressed(down, hidden);
}
#endif

}  // namespace rollserve
#endif
