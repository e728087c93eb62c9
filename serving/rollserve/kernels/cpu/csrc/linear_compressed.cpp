// The linear kernel with fp32 products on compressed weights. Its sums are those of linear.cpp, in
// the same order.
#include "compressed.h"

#if COMPRESSES_BF16
namespace rollserve {
using namespace compressed;
namespace {

// Free to reorder a group's products, GCC decodes far ahead of them, and spills.
struct InOrder : Fp32Dot {
  static ALWAYS_INLINE Vec add(Vec sums, Bits a, Bits b) {
    Vec result = Fp32Dot::add(sums, a, b);
    asm volatile("" : "+v"(result) : : "memory");
    return result;
  }
};

template <class Dot, int Rows>
ALWAYS_INLINE void add_pair(Vec (&sums)[Rows][2], const Word* x, int64_t depth,
                            const Bits (&w)[2]) {
  tile<Dot, 2>(sums, x, depth, [&](int64_t k, Bits* widened) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < 2; ++v) widened[v] = k ? w[v] & 0xffff0000 : w[v] << 16;
  });
}

// A lone tile of few rows decodes in registers. Otherwise a job's first tile expands the panel to
// plain bf16, which it and the later ones read.
enum class Pass { kOnly, kFirst, kLater };
thread_local Scratch plain_panel;
constexpr int kLead = 4;  // groups by which it expands ahead of its own products, to free registers
constexpr int kPrefetchBytes = 2048;

template <Pass kPass, int Rows, int NumPanels>
NO_INLINE void multiply(const LinearArgs& a, int64_t row, int64_t panel, Bits* plain) {
  const int64_t depth = a.weight.depth;
  const Word* x = reinterpret_cast<const Word*>(a.x + row * depth);
  Reader readers[NumPanels];
  UNROLL for (int p = 0; p < NumPanels; ++p) readers[p] = Reader(a.weight, panel + p);
  for (int32_t group = 0; kPass == Pass::kFirst && group < kLead; ++group)
    readers[0].expand(group, plain);
  Vec sums[NumPanels][Rows][2] = {};
  for (int32_t group = 0; group < depth / 4; ++group) {
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      if (Rows > 1 && kPass != Pass::kLater) {  // a lone row does better with the hardware's
        prefetch(readers[p].address(group) + kPrefetchBytes);
        prefetch(readers[p].address(group) + kPrefetchBytes + sizeof(Group) / 2);
      }
      Octets high[2];
      if (kPass == Pass::kOnly) readers[p].high_bytes(group, high);
      if (kPass == Pass::kFirst && group + kLead < depth / 4)
        readers[p].expand(group + kLead, plain);
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        Bits w[2];
        if (kPass == Pass::kOnly) readers[p].words(group, pair, high[pair], w);
        UNROLL for (int v = 0; kPass != Pass::kOnly && v < 2; ++v) w[v] =
            plain[4 * group + 2 * pair + v];
        add_pair<std::conditional_t<Rows <= 3, InOrder, Fp32Dot>>(sums[p], x + 4 * group + 2 * pair,
                                                                  depth, w);
      }
    }
  }
  UNROLL for (int p = 0; p < NumPanels; ++p) epilogue(a, row, panel + p, sums[p]);
}

}  // namespace

void linear_compressed(const LinearArgs& a) {
  multiply_all(a, [&](auto rows, auto panels, int64_t row, int64_t panel, Prefetch fetch) {
    constexpr int kRows = decltype(rows)::value, kPanels = decltype(panels)::value;
    if constexpr (kPanels == 1) {
      if (fetch.among > 1 || kRows == kTileRows) {
        Bits* plain = plain_panel.reserve<Bits>(a.weight.depth);
        if (fetch.is_first) return multiply<Pass::kFirst, kRows, 1>(a, row, panel, plain);
        return multiply<Pass::kLater, kRows, 1>(a, row, panel, plain);
      }
    }
    multiply<Pass::kOnly, kRows, kPanels>(a, row, panel, nullptr);
  });
}

void embed_compressed(const Panels& weight, int32_t id, float* out) {
  Reader reader(weight, id / kPanelWidth);
  const int column = id % kPanelWidth;
  for (int32_t group = 0; group < weight.depth / 4; ++group) {
    Octets high[2];
    reader.high_bytes(group, high);
    for (int pair = 0; pair < 2; ++pair) {
      Bits w[2];
      reader.words(group, pair, high[pair], w);
      const uint32_t word = w[column / kLanes][column % kLanes];
      store(out + 4 * group + 2 * pair, word << 16);
      store(out + 4 * group + 2 * pair + 1, word & 0xffff0000);
    }
  }
}

}  // namespace rollserve
#endif
