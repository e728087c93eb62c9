// The linear kernel with bf16 products and fp32 sums. Activations are rounded once, beforehand.
#include "amx.h"
#include "compressed.h"
#include "panels.h"

#if HAS_BF16_DOT
namespace rollserve {
namespace {

constexpr int kSlabWords = kBf16Slab / 2;

RoundedRows round_rows(const LinearArgs& a, int64_t tile_rows) {
  const int64_t depth = a.weight.depth;
  const RoundedRows rounded(Split(a.rows, tile_rows), ceil_div(depth, kBf16Slab), 2 * kBf16Slab);
  parallel_rows(a.rows, depth, [&](int64_t row) {
    const float* x = a.x + row * depth;
    char* to = rounded.row(row);
    for (int64_t k = 0; k < rounded.slabs * kBf16Slab; k += 2 * kLanes) {
      store(to + k / kBf16Slab * rounded.slab_stride() + k % kBf16Slab * 2,
            Bf16Dot::round(load_first(x + k, depth - k),
                           load_first(x + k + kLanes, depth - k - kLanes)));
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
  const int64_t groups = a.weight.depth / 4;
  // The panel's header and escapes are prefetched too, so this goes a little faster than its reads.
  const int64_t pace = ceil_div(a.weight.panel_bytes, groups * fetch.among);
  const char* coming = panel_start(a.weight, panel) + fetch.ahead;
  const char* slab = x.row(row);
  Vec sums[Rows][2] = {};
  for (int32_t group = 0; group < groups; slab += x.slab_stride()) {
    NO_UNROLL for (int word = 0; word < kSlabWords; word += 2, ++group, coming += pace) {
      UNROLL for (size_t line = 0; line < sizeof(Group); line += kCacheLine) {
        fetch.line(coming + line);
      }
      Octets high[2];
      reader.high_bytes(group, high);
      const Word* words = reinterpret_cast<const Word*>(slab) + word;
      tile<Bf16Dot, 2>(sums, words, kSlabWords, [&](int64_t pair, Bits(&w)[2]) {
        reader.words(group, pair, high[pair], w);
      });
    }
  }
  epilogue(a, row, panel, sums);
}
#endif

}  // namespace

void linear_bf16(const LinearArgs& a) {
#if HAS_AMX
  // Even for one row, since AMX and the vector instruction round their sums differently.
  multiply_bf16_on_amx(a, round_rows(a, amx::kMaxRows));
#else
  const RoundedRows x = round_rows(a, kTileRows);
  multiply_all(a, [&](auto rows, auto panels, auto... where) {
    constexpr int kRows = decltype(rows)::value, kPanels = decltype(panels)::value;
#if COMPRESSES_BF16
    static_assert(kPanels == 1);
    if (a.weight.format == Format::kCompressed) return multiply_compressed<kRows>(a, x, where...);
#endif
    multiply<kRows, kPanels>(a, x, where...);
  });
#endif
}

}  // namespace rollserve
#endif
