// The linear kernel's products on AMX, in bf16 or in int8.
//
// A job is one panel for a block of rows. It takes the panel a chunk of depths at a time, which
// stays in L1 while the rows pass from L2, two tiles by two. So weights are read once and in order.
#include "amx.h"
#include "panels.h"

#if HAS_AMX
namespace rollserve {
namespace {

// Sized for a Xeon with 48 KiB of L1 and 2 MiB of L2 (Sapphire Rapids).
constexpr int64_t kBlockBytes = 1 << 20;  // of activations
constexpr int64_t kChunkSlabs = 8;
constexpr int64_t kAhead = 16 << 10;  // how far the prefetches lead, in bytes
constexpr int kMaxTiles = 32;         // in a block
constexpr int kMaxInt4Groups = 16;

using PanelRow = Vec[2];                       // one row's sums over a panel
constexpr int64_t kStride = sizeof(PanelRow);  // which is also that of the weights' rows

// Prefetches a run of weights a little at a time, from four pages in turn: each page is a stream to
// the hardware, and a core reads four streams half as fast again as it reads one.
class Prefetcher {
 public:
  explicit Prefetcher(const char* start) : start_(start + kAhead) {}

  // Plans to fetch `bytes` more, over that many calls of `step`.
  void plan(int64_t bytes, int64_t steps) {
    planned_ += bytes;
    pace_ = ceil_div(planned_ - done_, steps);
  }

  ALWAYS_INLINE void step() {
    constexpr uint64_t kPage = 4096, kSpan = 4 * kPage;
    for (const int64_t end = std::min(planned_, done_ + pace_); done_ < end;
         done_ += 4 * kCacheLine) {
      const char* line = start_ + done_ / kSpan * kSpan + done_ % kSpan / 4;
      UNROLL for (int page = 0; page < 4; ++page) prefetch(line + page * kPage);
    }
  }

 private:
  const char* start_;
  int64_t planned_ = 0, done_ = 0, pace_ = 0;
};

// Adds some slabs' products to the tiles of sums: two for each of `Tiles` tiles of rows.
template <bool IsBf16, int Tiles>
ALWAYS_INLINE void add_slabs(const RoundedRows& x, const char* rows, const char* weights,
                             int64_t slabs, Prefetcher& prefetcher) {
  using namespace amx;
  const auto add = [](auto sums) __attribute__((always_inline)) {
    constexpr int kSums = decltype(sums)::value, kA = kA0 + kSums / 2, kB = kB0 + kSums % 2;
    IsBf16 ? add_bf16<kSums, kA, kB>() : add_int8<kSums, kA, kB>();
  };
  const int64_t slab_bytes = x.slab_bytes, slab_stride = x.slab_stride();
  const int64_t tile_bytes = x.tile_bytes();
  for (; slabs > 0; --slabs, rows += slab_stride, weights += slab_bytes / 4 * kStride) {
    load_once<kA0>(rows, slab_bytes);
    amx::load<kB0>(weights, kStride);
    add(std::integral_constant<int, 0>{});
    amx::load<kB1>(weights + kRowBytes, kStride);
    add(std::integral_constant<int, 1>{});
    if constexpr (Tiles == 2) {
      load_once<kA1>(rows + tile_bytes, slab_bytes);
      add(std::integral_constant<int, 2>{});
      add(std::integral_constant<int, 3>{});
    }
    prefetcher.step();
  }
}

template <int Tiles>
ALWAYS_INLINE void zero_sums() {
  amx::for_tiles<2 * Tiles>([](auto t) { amx::zero<decltype(t)::value>(); });
}

template <int Tiles>
ALWAYS_INLINE void load_sums(const PanelRow* sums, int64_t height) {
  amx::for_tiles<2 * Tiles>(
      [&](auto t) { amx::load<decltype(t)::value>(sums[t / 2 * height] + t % 2, kStride); });
}

template <int Tiles>
ALWAYS_INLINE void store_sums(PanelRow* sums, int64_t height) {
  amx::for_tiles<2 * Tiles>(
      [&](auto t) { amx::store<decltype(t)::value>(sums[t / 2 * height] + t % 2, kStride); });
}

struct Job {
  const LinearArgs& a;
  const RoundedRows& x;
  int64_t panel, first_tile, tiles;
  PanelRow* sums;  // of the block's rows

  // Calls f(tiles, first row, rows, their sums) for each pair of tiles, and any odd one.
  template <class F>
  ALWAYS_INLINE void for_pairs(F f) const {
    for (int64_t t = 0; t < tiles; t += 2) {
      const int64_t row = x.tiles.start(first_tile + t);
      with_constant<2>(tiles - t, [&](auto count) {
        f(count, row, std::min(count * x.tiles.length, a.rows - row), sums + t * x.tiles.length);
      });
    }
  }

  void finish(int64_t row, int64_t rows, const PanelRow* sums) const {
    for (int64_t r = 0; r < rows; ++r) epilogue(a, row + r, panel, sums[r][0], sums[r][1]);
  }
};

void multiply_bf16(const Job& job) {
  constexpr int64_t kSlabBytes = kBf16Slab / 2 * kStride;
  const RoundedRows& x = job.x;
  const char* weights = panel_start(job.a.weight, job.panel);
  Prefetcher prefetcher(weights);
  const Split chunks(x.slabs, job.tiles > 2 ? kChunkSlabs : x.slabs);
  for (int64_t c = 0; c < chunks.count; ++c) {
    const int64_t first = chunks.start(c), slabs = chunks.size(c);
    prefetcher.plan(slabs * kSlabBytes, slabs * ceil_div(job.tiles, 2));
    job.for_pairs([&](auto tiles, int64_t row, int64_t rows, PanelRow* sums) {
      constexpr int kTiles = decltype(tiles)::value;
      c == 0 ? zero_sums<kTiles>() : load_sums<kTiles>(sums, x.tiles.length);
      add_slabs<true, kTiles>(x, x.row(row) + first * x.slab_stride(), weights + first * kSlabBytes,
                              slabs, prefetcher);
      store_sums<kTiles>(sums, x.tiles.length);
      if (c + 1 == chunks.count) job.finish(row, rows, sums);
    });
  }
}

// Rewrites int4 groups as int8 groups would be.
void unpack_int4(const char* from, int64_t groups, Bits* to) {
  typedef int8_t Bytes __attribute__((vector_size(sizeof(Bits))));
  for (; groups > 0; --groups) {
    *to++ = load<Bits>(from);
    from += sizeof(Bits);
    UNROLL for (int quad = 0; quad < kInt4Group / 4; ++quad, from += sizeof(Bits)) {
      UNROLL for (int v = 0; v < 2; ++v) {
        *to++ = (Bits)((Bytes)(load<Bits>(from) >> 4 * v & 0x0f0f0f0f) - 8);
      }
    }
  }
}

void multiply_int(const Job& job, const GroupScale* scales) {
  const RoundedRows& x = job.x;
  const Panels& weight = job.a.weight;
  const bool is_int4 = weight.format == Format::kInt4;
  const int64_t slabs = weight.group / x.slab_bytes, groups = x.slabs / slabs;
  const int64_t stored_bytes = weight.panel_bytes / groups;
  const int64_t group_bytes = sizeof(Bits) + weight.group / 4 * kStride;
  const char* stored = panel_start(weight, job.panel);
  Prefetcher prefetcher(stored);
  Bits unpacked[kMaxInt4Groups * (1 + kInt4Group / 2)];
  std::memset(job.sums, 0, job.tiles * x.tiles.length * sizeof(PanelRow));
  const Split chunks(groups, ceil_div(kMaxInt4Groups * kInt4Group, weight.group));
  for (int64_t c = 0; c < chunks.count; ++c) {
    const int64_t first = chunks.start(c), count = chunks.size(c);
    const char* chunk = stored + first * stored_bytes;
    if (is_int4) {
      unpack_int4(chunk, count, unpacked);
      chunk = reinterpret_cast<const char*>(unpacked);
    }
    prefetcher.plan(count * stored_bytes, count * slabs * ceil_div(job.tiles, 2));
    job.for_pairs([&](auto tiles, int64_t row, int64_t rows, PanelRow* sums) {
      constexpr int kTiles = decltype(tiles)::value;
      const auto multiply = [&](int64_t g) __attribute__((always_inline)) {
        zero_sums<kTiles>();
        add_slabs<false, kTiles>(x, x.row(row) + (first + g) * slabs * x.slab_stride(),
                                 chunk + g * group_bytes + sizeof(Bits), slabs, prefetcher);
      };
      multiply(0);
      for (int64_t g = 0; g < count; ++g) {
        PanelRow dots[2 * amx::kMaxRows];
        store_sums<kTiles>(dots, x.tiles.length);
        if (g + 1 < count) multiply(g + 1);  // which AMX does while this group is scaled
        const char* group = chunk + g * group_bytes;
        const Vec weight_scales[] = {widen_bf16(group, 0), widen_bf16(group, 1)};
        const GroupScale* row_scale = scales + row * groups + first + g;
        for (int64_t r = 0; r < rows; ++r, row_scale += groups) {
          const float scale = row_scale->scale;
          UNROLL for (int v = 0; v < 2; ++v) {
            const Vec dot = __builtin_convertvector((Ints)dots[r][v], Vec);
            sums[r][v] = fma(dot, weight_scales[v] * scale, sums[r][v]);
          }
        }
      }
      if (c + 1 == chunks.count) job.finish(row, rows, sums);
    });
  }
}

}  // namespace

void multiply_on_amx(const LinearArgs& a, const RoundedRows& x, const GroupScale* scales) {
  const int64_t panels = a.num_panels();
  const int64_t most = std::clamp<int64_t>(kBlockBytes / x.tile_bytes() / 2, 1, kMaxTiles / 2);
  const Split blocks(ceil_div(x.tiles.count, 2), most);  // of pairs of tiles
  parallel_for(blocks.count * panels, [&](int64_t index) {
    const int64_t first_tile = 2 * blocks.start(index / panels);
    const int64_t tiles = std::min(2 * blocks.length, x.tiles.count - first_tile);
    PanelRow sums[kMaxTiles * amx::kMaxRows];
    const Job job{a, x, a.first_panel() + index % panels, first_tile, tiles, sums};
    amx::configure(x.tiles.length, x.slab_bytes / 4);
    scales ? multiply_int(job, scales) : multiply_bf16(job);
  });
}

}  // namespace rollserve
#endif
