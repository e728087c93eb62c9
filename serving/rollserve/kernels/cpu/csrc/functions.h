// Elementwise functions on vectors, good to a few parts in ten million. NaN stays NaN.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace rollserve {

template <int N>
ALWAYS_INLINE Vec polynomial(Vec x, const float (&highest_first)[N]) {
  Vec y = splat(highest_first[0]);
  UNROLL for (int i = 1; i < N; ++i) y = fma(y, x, splat(highest_first[i]));
  return y;
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. Exactly zero below -87, which attention's mask relies on.
ALWAYS_INLINE Vec exp(Vec x) {
  constexpr float kTaylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1, 1};
  x = x > 88.f ? splat(88.f) : x;
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Vec n = shifted - kRounder;
  // ln(2) in two parts, the first short enough for its product with n to be exact.
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : polynomial(r, kTaylor) * power;
}

// e^x for x <= 0, to a part in 10,000, which is enough for a result that is rounded to bf16.
ALWAYS_INLINE Vec rough_exp(Vec x) {
  constexpr float kMinimax[] = {0.05517165f, 0.24261114f, 0.69326097f, 0.99992806f};  // 2^r
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Vec r = fma(x, splat(1.44269504f), kRounder - shifted);
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : polynomial(r, kMinimax) * power;
}

// To the nearest bf16, ties to even. For finite values only.
ALWAYS_INLINE Vec round_to_bf16(Vec x) {
  const Bits bits = (Bits)x;
  return (Vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

ALWAYS_INLINE Vec tanh(Vec x) { return 2.f * sigmoid(2.f * x) - 1.f; }

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
ALWAYS_INLINE Vec normal_cdf(Vec x) {
  constexpr float kErfc[] = {1.061405429f,  -1.453152027f, 1.421413741f,
                             -0.284496736f, 0.254829592f,  0};
  const Vec z = (x < 0.f ? -x : x) * 0.70710678f;
  const Vec tail = .5f * polynomial(1.f / (1.f + 0.3275911f * z), kErfc) * exp(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

constexpr float kSwigluLimit = 7;

ALWAYS_INLINE Vec activate(Vec x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::kRelu:
      return x < 0.f ? Vec{} : x;
    case Activation::kRelu2:
      return x < 0.f ? Vec{} : x * x;
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kSwigluOai:
      x = x > kSwigluLimit ? splat(kSwigluLimit) : x;
      return x * sigmoid(1.702f * x);
    case Activation::kNone:
      break;
  }
  return x;
}

// Calls f with the activation as a compile-time constant.
template <class F>
ALWAYS_INLINE void with_activation(Activation activation, F f) {
  with_constant<kNumActivations>(int(activation) + 1, [&](auto number) {
    f(std::integral_constant<Activation, Activation(decltype(number)::value - 1)>{});
  });
}

ALWAYS_INLINE Vec gated(Vec gate, Vec value, Activation activation) {
  if (activation == Activation::kSwigluOai) {
    value = value > kSwigluLimit ? splat(kSwigluLimit) : value;
    value = (value < -kSwigluLimit ? splat(-kSwigluLimit) : value) + 1.f;
  }
  return activate(gate, activation) * value;
}

}  // namespace rollserve
