// Runs every kernel on fixed numbers, and writes the outputs to standard output as raw floats.
// It aborts if a row's result depends on its batch.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "dot.h"
#include "kernels.h"
#include "pool.h"
#include "simd.h"

using namespace rollserve;
static_assert(kLanes == 4, "NEON and SSE2 share a layout, which is why they can be compared");

static std::mt19937 rng;

static std::vector<float> floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = int(rng() % 2001) / 1000.f - 1;
  return values;
}

static void emit(const float* values, size_t count) { std::fwrite(values, 4, count, stdout); }

constexpr int64_t kDepth = 301, kPanels = 7;

static void linears(const Panels& weight, bool is_mixed) {
  constexpr int64_t kRows = 29;
  for (int activation = 0; activation < 5; ++activation) {
    const bool gated = activation % 2;
    const int64_t width = kPanels * (gated ? 4 : 8) - 3;
    auto x = floats(kRows * kDepth), bias = floats(kPanels * 8), residual = floats(kRows * width);
    for (float& value : x) value = std::round(value * 128) / (128 << rng() % 9);  // exact in bf16
    std::vector<float> together(kRows * width), fewer = together;
    LinearArgs args{x.data(), weight,          bias.data(),     Activation(activation),
                    gated,    residual.data(), together.data(), kRows,
                    width,    nullptr,         is_mixed};
    linear(args);
    for (args.out = fewer.data(), args.rows = 1; args.rows < kRows; ++args.rows) {
      linear(args);
      if (!std::equal(args.out, args.out + args.rows * width, together.begin())) std::abort();
    }
    emit(together.data(), together.size());
  }
  const int32_t ids[] = {0, 13, 55};
  float rows[3 * kDepth];
  embed(weight, ids, 3, rows);
  emit(rows, 3 * kDepth);
}

static void dense_linears(Format format, bool is_mixed) {
  const int64_t depth = format == Format::kBf16 ? round_up(kDepth, kBf16Slab) : kDepth;
  const int64_t panel_bytes = depth * (format == Format::kFp32 ? 32 : 16);
  std::vector<uint16_t> words(kPanels * panel_bytes / 2);
  for (uint16_t& word : words) word = (rng() & 0x81ff) | 0x3a00;  // modest in any of the formats
  linears({words.data(), format, kPanels, kDepth, panel_bytes}, is_mixed);
}

// With 8-bit integers, these are rotated and in long groups. The narrower have offsets.
static void quantized_linears(Codes codes, int bits, bool is_mixed) {
  const bool has_bytes = codes == Codes::kIntegerTable || (codes == Codes::kIntegers && bits == 8);
  const bool is_rotated = has_bytes && bits == 8,
             has_offsets = codes == Codes::kIntegers && bits < 8;
  const int64_t group = is_rotated ? 5 * kRotation : bits == 6 ? 16 : 32;
  const uint8_t flip = has_bytes && kSignedLevels ? 128 : 0;
  const std::vector<float> float_table = floats(16);
  uint8_t integer_table[16];
  for (uint8_t& level : integer_table) level = rng() ^ flip;
  Quantization q{codes,
                 bits,
                 has_bytes ? 128 - flip : 0,
                 group,
                 ceil_div(kDepth, group),
                 {},
                 {},
                 0,
                 is_rotated,
                 nullptr,
                 integer_table,
                 float_table.data()};
  q.scales[0] = q.offsets[0] = {FactorType::kInt8, 0, 16};
  q.scales[1] = q.offsets[1] = {FactorType::kBf16, 0, 0};
  if (!has_offsets) q.offsets[0] = {};
  q.header_bytes = 16 + round_up(8 * q.groups_per_chunk(), 16);
  const int64_t chunk_bytes = q.chunk_bytes();
  const int64_t panel_bytes = ceil_div(q.groups, q.groups_per_chunk()) * chunk_bytes;
  std::vector<uint8_t> bytes(kPanels * panel_bytes);
  for (size_t i = 0; i < bytes.size(); ++i) {
    const int64_t at = i % chunk_bytes;
    bytes[i] = rng() ^ (bits == 8 && at >= q.header_bytes ? flip : 0);
    if (at < 16 && at % 2) bytes[i] = 0x35;  // the high byte of a small bf16
  }
  linears({bytes.data(), Format::kQuantized, kPanels, kDepth, panel_bytes, q}, is_mixed);
}

static void integer_linears(bool is_mixed) {
  for (const int bits : {4, 5, 6, 8}) quantized_linears(Codes::kIntegers, bits, is_mixed);
  quantized_linears(Codes::kIntegerTable, 4, is_mixed);
}

static void attentions(bool is_bf16) {
  constexpr int kTokens = 300, kBlocks = 19, kHeads = 6, kKvHeads = 2, kDim = 20;
  constexpr int kWidth = (kHeads + 2 * kKvHeads) * kDim;
  auto qkv = floats(kTokens * kWidth), cos_sin = floats(kTokens * kDim), slopes = floats(kHeads);
  for (float& slope : slopes) slope /= 64;
  std::vector<uint32_t> pages(kBlocks * kKvHeads * 2 * kDim * kBlockSize);
  std::vector<int32_t> counting(kTokens), offsets{0, kTokens}, one{0, 1};
  for (int i = 0; i < kTokens; ++i) counting[i] = i;
  const int32_t* positions = counting.data();
  const Cache cache{pages.data(), kKvHeads, kDim, is_bf16, kDim};
  for (const bool variant : {false, true}) {
    rotate_and_cache({qkv.data(),
                      cache,
                      positions,
                      positions,
                      variant ? .9f : 0,
                      {},
                      {},
                      cos_sin.data(),
                      kDim / 2,
                      variant,
                      kTokens,
                      kHeads});
    std::vector<float> out(kTokens * kHeads * kDim), normed = out, alone(kHeads * kDim);
    AttentionArgs args{
        qkv.data(), cache, positions,         offsets.data(),   counting.data(), slopes.data(),
        variant,    .3f,   variant ? 2.f : 0, variant ? 11 : 0, out.data(),      1,
        kBlocks,    kHeads};
    attention(args);
    args.cu_seqlens_q = one.data(), args.out = alone.data();
    for (int token = 0; token < kTokens; ++token, ++args.positions, args.qkv += kWidth) {
      attention(args);
      if (!std::equal(alone.begin(), alone.end(), &out[token * alone.size()])) std::abort();
    }
    emit(out.data(), out.size());
    norm({out.data(),
          {cos_sin.data(), cos_sin.data() + 7, 1e-5f, variant, kHeads * kDim - 1},
          cos_sin.data(),
          normed.data(),
          40});
    emit(normed.data(), 40 * (kHeads * kDim - 1));
  }
}

static void samples() {
  std::vector<float> logits(1003);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = float(i * 7919 % 1009) / 100;
  const int32_t row = 0;
  for (const SampleParams params :
       {SampleParams{0, 0, 1, 0, 0, true}, SampleParams{.7, 3, .9, 0, .6, true},
        SampleParams{1.3, 0, .8, .1, .3, true}}) {
    Sampled sampled;
    sample({logits.data(), int64_t(logits.size()), &row, &params, 1, &sampled});
    const float results[] = {float(sampled.token), float(sampled.logprob)};
    emit(results, 2);
  }
}

int main(int, char** arguments) {
  set_threads(3, 0);
  const std::string part = arguments[1];
  if (part == "full") {
    for (const Format format : {Format::kFp32, Format::kFp16, Format::kBf16}) {
      dense_linears(format, false);
    }
    integer_linears(false);
    quantized_linears(Codes::kFp8, 8, false), quantized_linears(Codes::kFloatTable, 4, false);
    attentions(false);
    samples();
  }
  if (part == "bf16") dense_linears(Format::kBf16, true), quantized_linears(Codes::kFp8, 8, true);
  if (part == "integers") integer_linears(true);
#if HAS_BF16_DOT
  if (part == "attention") attentions(true);
#else
  if (part == "attention") attentions(false);
#endif
}
