// The linear kernel's products on AMX, in bf16 or in int8.
//
// A job is one panel for a block of rows. It takes the panel a chunk of depths at a time, which
// stays in L1 while the rows pass from L2, two tiles by two. So weights are read once and in order.
#include "amx.h"
#include "quantized.h"

#if HAS_AMX
namespace rollserve {
namespace {

// Sized for a Xeon with 48 KiB of L1 and 2 MiB of L2 (Sapphire Rapids).
constexpr int64_t kBlockBytes = 1 << 20;  // of activations
constexpr int64_t kChunkSlabs = 8;
constexpr int64_t kAhead = 16 << 10;  // how far the prefetches lead, in bytes
constexpr int kMaxTiles = 32;         // in a block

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
      if (c + 1 == chunks.count) epilogue(job.a, row, rows, job.panel, sums);
    });
  }
}

// The next two have the arithmetic of their namesakes in linear_quantized.cpp, for one tile.
ALWAYS_INLINE void add_group(PanelRow* sums, const PanelRow* dots, int64_t rows,
                             const GroupFactors& factors, const GroupScale* scales) {
  const Vec weight_scales[] = {factors.scales[0], factors.scales[1]};
  for (int64_t r = 0; r < rows; ++r) {
    const GroupScale own = scales[r];
    UNROLL for (int v = 0; v < 2; ++v) {
      const Vec dot = __builtin_convertvector((Ints)dots[r][v] + own.correction, Vec);
      sums[r][v] = fma(dot, weight_scales[v] * own.scale, sums[r][v]);
    }
  }
}

void add_offsets(PanelRow* sums, int64_t rows, const GroupFactors* factors, int64_t groups,
                 const GroupScale* scales, int64_t stride) {
  for (int64_t r = 0; r < rows; ++r) {
    Vec own[] = {sums[r][0], sums[r][1]};
    for (int64_t g = 0; g < groups; ++g) {
      const Vec total = splat(scales[g * stride + r].sum);
      UNROLL for (int v = 0; v < 2; ++v) own[v] = fma(factors[g].offsets[v], total, own[v]);
    }
    sums[r][0] = own[0], sums[r][1] = own[1];
  }
}

void multiply_quantized(const Job& job, const Activations& activations) {
  const RoundedRows& x = job.x;
  const Quantization& q = job.a.weight.quantization;
  const int64_t slabs = ceil_div(q.group, kRotation), per_chunk = q.groups_per_chunk();
  const char* chunk = panel_start(job.a.weight, job.panel);
  Prefetcher prefetcher(chunk);
  GroupFactors factors[kMaxChunkGroups] = {};
  Bits bytes[kChunk / kPiece * kPieceVectors];
  std::memset(job.sums, 0, job.tiles * x.tiles.length * sizeof(PanelRow));
  for (int64_t first = 0; first < q.groups; first += per_chunk, chunk += q.chunk_bytes()) {
    const int64_t count = std::min(per_chunk, q.groups - first);
    const char* codes = chunk + q.header_bytes;
    expand_factors(q, chunk, count, factors);
    if (q.bits != 8) {
      expand_to_bytes(q, codes, count * q.group / kPiece, bytes);
      codes = reinterpret_cast<const char*>(bytes);
    }
    prefetcher.plan(q.chunk_bytes(), count * slabs * ceil_div(job.tiles, 2));
    job.for_pairs([&](auto tiles, int64_t row, int64_t rows, PanelRow* sums) {
      constexpr int kTiles = decltype(tiles)::value;
      const auto multiply = [&](int64_t g) __attribute__((always_inline)) {
        const uint64_t column = (first + g) * q.group;
        const char* levels = x.row(row) + column / kRotation * x.slab_stride() + column % kRotation;
        zero_sums<kTiles>();
        add_slabs<false, kTiles>(x, levels, codes + g * q.group / 4 * kStride, slabs, prefetcher);
      };
      const int64_t height = x.tiles.length, stride = activations.group_stride();
      const GroupScale* scales[kTiles];
      for (int t = 0; t < kTiles; ++t)
        scales[t] = activations.scales(row + t * height) + first * stride;
      const auto rows_of = [&](int t) { return std::min(height, rows - t * height); };
      multiply(0);
      for (int64_t g = 0; g < count; ++g) {
        PanelRow dots[2 * amx::kMaxRows];
        store_sums<kTiles>(dots, x.tiles.length);
        if (g + 1 < count) multiply(g + 1);  // which AMX does while this group is scaled
        for (int t = 0; t < kTiles; ++t) {
          add_group(sums + t * height, dots + t * height, rows_of(t), factors[g],
                    scales[t] + g * stride);
        }
      }
      for (int t = 0; q.has_offsets() && t < kTiles; ++t) {
        add_offsets(sums + t * height, rows_of(t), factors, count, scales[t], stride);
      }
      if (first + count == q.groups) epilogue(job.a, row, rows, job.panel, sums);
    });
  }
}

// Runs `multiply` on every job. An instruction takes this many words of each row.
template <class Multiply>
void run_jobs(const LinearArgs& a, const RoundedRows& x, int64_t words, Multiply multiply) {
  const int64_t panels = a.num_panels();
  const int64_t most = std::clamp<int64_t>(kBlockBytes / x.tile_bytes() / 2, 1, kMaxTiles / 2);
  const Split blocks(ceil_div(x.tiles.count, 2), most);  // of pairs of tiles
  parallel_for(blocks.count * panels, [&](int64_t index) {
    const int64_t first_tile = 2 * blocks.start(index / panels);
    const int64_t tiles = std::min(2 * blocks.length, x.tiles.count - first_tile);
    PanelRow sums[kMaxTiles * amx::kMaxRows];
    amx::configure(x.tiles.length, words);
    multiply(Job{a, x, a.first_panel() + index % panels, first_tile, tiles, sums});
  });
}

}  // namespace

void multiply_bf16_on_amx(const LinearArgs& a, const RoundedRows& x) {
  run_jobs(a, x, kBf16Slab / 2, multiply_bf16);
}

void multiply_quantized_on_amx(const LinearArgs& a, const Activations& x) {
  const int64_t words = std::min<int64_t>(a.weight.quantization.group, kRotation) / 4;
  run_jobs(a, x.rows, words, [&](const Job& job) { multiply_quantized(job, x); });
}

}  // namespace rollserve
#endif
