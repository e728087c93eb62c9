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

static void linears(Format format, bool is_mixed) {
  constexpr int64_t kRows = 29, kDepth = 173, kPanels = 7;
  const int64_t group = format == Format::kInt8 ? 3 * kRotation : kInt4Group;
  const int64_t group_bytes = 16 + group * (format == Format::kInt8 ? 8 : 4);
  int64_t panel_bytes = ceil_div(kDepth, group) * group_bytes;
  if (format == Format::kBf16) panel_bytes = round_up(kDepth, kBf16Slab) * 16;
  if (format < Format::kBf16) panel_bytes = kDepth * (format == Format::kFp32 ? 32 : 16);
  std::vector<uint16_t> words(kPanels * panel_bytes / 2);
  for (size_t i = 0; i < words.size(); ++i) {
    // A modest number in any floating-point format; or any bits at all, for the levels.
    const bool is_level = is_integer(format) && 2 * i % group_bytes >= 16;
    words[i] = is_level ? rng() : (rng() & 0x81ff) | (format == Format::kInt8 ? 0x3600 : 0x3a00);
  }
  const Panels weight{words.data(), format, kPanels, kDepth, panel_bytes, group};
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
    for (const Format format :
         {Format::kFp32, Format::kFp16, Format::kBf16, Format::kInt8, Format::kInt4}) {
      linears(format, false);
    }
    attentions(false);
    samples();
  }
  if (part == "bf16") linears(Format::kBf16, true);
  if (part == "integers") linears(Format::kInt8, true), linears(Format::kInt4, true);
#if HAS_BF16_DOT
  if (part == "attention") attentions(true);
#else
  if (part == "attention") attentions(false);
#endif
}
