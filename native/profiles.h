// Each kernel as a function of one number q: a distance or an inner product, times a stretch.
//
// A profile gives k less a level. It keeps the digits of that difference for a wide kernel, where k
// and the level are both nearly 1, and for a narrow one, where both are nearly 0.
#pragma once

#include <array>

#include "vectors.h"

namespace jmmd {

// In the order of PROFILES in jmmd/_formulas/terms.py.
enum class Profile {
  kGaussian,
  kLaplace,
  kMatern1,  // nu = 1/2, and so on
  kMatern3,
  kMatern5,
  kRational,
  kInverseRoot,
  kEnergy,
  kPolynomial,
  kConstant,
};

enum class Metric { kSquared, kAbsolute, kInner, kNone };

constexpr Metric metric_of(Profile profile) {
  if (profile == Profile::kLaplace) return Metric::kAbsolute;
  if (profile == Profile::kPolynomial) return Metric::kInner;
  return profile == Profile::kConstant ? Metric::kNone : Metric::kSquared;
}

constexpr bool has_bandwidth(Profile profile) { return profile < Profile::kEnergy; }

// A root of the squared distance needs that to a small relative error, and 0 at a tie.
constexpr bool has_kink(Profile profile) {
  return profile == Profile::kMatern1 || profile == Profile::kEnergy;
}

constexpr double kLog2 = 0.693147180559945309417;
constexpr Real kFar = 1e30;  // q is capped here, so that an overflow gives k = 0 and not NaN

// The stretch at which q suits the profile, if distances are in bandwidths.
constexpr double stretch_of(Profile profile) {
  switch (profile) {
    case Profile::kGaussian:
      return -0.5 / kLog2;
    case Profile::kLaplace:
      return -1 / kLog2;
    case Profile::kMatern3:
      return 3;
    case Profile::kMatern5:
      return 5;
    default:
      return 1;
  }
}

// Coefficients start from the lowest power.
template <std::size_t Size>
JMMD_INLINE Vec polynomial(const std::array<Real, Size>& coefficients, Vec x) {
  Vec value = splat(coefficients[Size - 1]);
#pragma GCC unroll 16
  for (std::size_t i = Size - 1; i > 0; --i) value = value * x + coefficients[i - 1];
  return value;
}

// Those of the series of exp(rate x), from the power `first` on.
template <std::size_t Size>
constexpr std::array<Real, Size> exp_series(double rate, std::size_t first) {
  std::array<Real, Size> found = {};
  double term = 1;
  for (std::size_t power = 1; power < first + Size; ++power) {
    term *= rate / power;
    if (power >= first) found[power - first] = term;
  }
  return found;
}

constexpr int kMantissa = Limits::digits - 1;
constexpr int kBias = Limits::max_exponent - 1;

// 2^t as power (1 + rest). The level cancels against the power before the small rest is added.
struct Exponential {
  Vec exponent, power, rest;

  JMMD_INLINE explicit Exponential(Vec t) : exponent(maximum(t, splat(-kBias))) {
    // Adding this rounds t, and leaves its biased value in the lowest bits. At -kBias that is 0.
    constexpr Real kShifter = Real(Bits(3) << (kMantissa - 1)) + kBias;
    const Vec shifted = exponent + kShifter, fraction = exponent - (shifted - kShifter);
    typedef std::make_unsigned_t<Bits> Unsigned __attribute__((vector_size(JMMD_VECTOR_BYTES)));
    power = (Vec)((Unsigned)shifted << kMantissa);
    // (2^f - 1) / f on [-1/2, 1/2]. In float32 it is a Chebyshev fit, good to a relative 2e-8.
    constexpr std::array<Real, 6> kFitted = {0.693147188,   0.240226509,   0.055503571,
                                             0.00961805667, 0.00133908674, 0.000154614475};
    constexpr auto kSeries = exp_series<13>(kLog2, 1);
    rest = fraction * (kFloat32 ? polynomial(kFitted, fraction) : polynomial(kSeries, fraction));
  }
  JMMD_INLINE Vec minus(Real level) const { return power * rest + (power - level); }
  JMMD_INLINE Vec value() const { return power * rest + power; }
};

// log(1 + u) for u >= 0, as n log 2 + 2 atanh(z), where |z| < 0.172.
JMMD_INLINE Vec log_one_plus(Vec u) {
  constexpr int kTerms = kFloat32 ? 5 : 11;
  constexpr auto kSeries = [] {
    std::array<Real, kTerms> found = {};
    for (int i = 0; i < kTerms; ++i) found[i] = 2.0 / (2 * i + 1);
    return found;
  }();
  const Vec whole = 1 + u;
  const BitVec n = ((BitVec)whole - (BitVec)splat(0.70710678118654752)) >> kMantissa;
  const Vec f = n == 0 ? u : (Vec)((BitVec)whole - (n << kMantissa)) - 1, z = f / (2 + f);
  return __builtin_convertvector(n, Vec) * Real(kLog2) + z * polynomial(kSeries, z * z);
}

// What a profile needs besides q.
struct Shape {
  Real level;
  Real parameter;  // alpha, a polynomial's offset, or the length that Energy's distances are in
  int degree;
};

// The compiler drops the fields that a caller does not read.
struct Point {
  Vec value;  // k - level
  Vec slope;  // dk / dq; for Energy, without its length
  Vec q;      // as it was capped
  Vec by_parameter = {};
};

template <Profile Kind>
JMMD_INLINE Point matern(Vec q, Real level) {
  q = minimum(maximum(q, Vec{}), splat(kFar));
  const Vec s = root(q);
  const Exponential decay(s * Real(-1 / kLog2));
  const Vec e = decay.value();
  if constexpr (Kind == Profile::kMatern1) {
    return {decay.minus(level), where(s > 0, Real(-0.5) * e / s), q};
  } else {
    // Near 0, 1 - k is exp(-s) times what the series of exp(s) has beyond the kernel's polynomial.
    constexpr bool kFifth = Kind == Profile::kMatern5;
    constexpr Real kSquare = kFifth ? 1.0 / 3 : 0;
    constexpr auto kTail = exp_series<(kFloat32 ? 7 : 14)>(1, 3);
    const Vec small = minimum(s, splat(0.5));
    const Vec lack = e * q * (Real(0.5) - kSquare + small * polynomial(kTail, small));
    const Vec value = s < Real(0.5) ? (1 - level) - lack : (1 + s + kSquare * q) * e - level;
    return {value, kFifth ? (1 + s) * e * Real(-1.0 / 6) : e * Real(-0.5), q};
  }
}

template <Profile Kind>
JMMD_INLINE Point profile(Vec q, const Shape& shape) {
  const Real level = shape.level;
  if constexpr (Kind == Profile::kGaussian || Kind == Profile::kLaplace) {
    const Exponential k(q);
    return {k.minus(level), Real(kLog2) * k.value(), k.exponent};
  } else if constexpr (Kind == Profile::kRational) {
    const Real alpha = shape.parameter;
    q = minimum(maximum(q, Vec{}), splat(kFar));
    const Vec u = minimum(q * (Real(0.5) / alpha), splat(Limits::max())), log = log_one_plus(u);
    const Exponential k(log * Real(-alpha / kLog2));
    const Vec share = k.value() / (1 + u);
    return {k.minus(level), where(q < kFar, Real(-0.5) * share), q, share * u - k.value() * log};
  } else if constexpr (Kind == Profile::kInverseRoot) {
    q = minimum(q, splat(kFar));
    const Vec s = root(1 + q), inverse = 1 / (s * (1 + s)), k = (1 + s) * inverse;
    return {q < 1 ? (1 - level) - q * inverse : k - level, Real(-0.5) * k * k * k, q};
  } else if constexpr (Kind == Profile::kEnergy) {
    const Vec s = root(q);
    return {-shape.parameter * s - level, where(s > 0, Real(-0.5) / s), Vec{}};
  } else if constexpr (Kind == Profile::kPolynomial) {
    // (q + offset)^degree - offset^degree, with q as a factor, which keeps the digits of small
    // rows.
    const Real offset = shape.parameter, degree = shape.degree;
    Vec terms = splat(1), earlier = {};
    Real power = 1;
    for (int i = 1; i < shape.degree; ++i) {
      earlier = terms;
      power *= offset;
      terms = terms * (q + offset) + power;
    }
    return {q * terms - level, degree * (q * earlier + power), q, degree * q * earlier};
  } else if constexpr (Kind == Profile::kConstant) {
    return {splat(1 - level), Vec{}, Vec{}};
  } else {
    return matern<Kind>(q, level);
  }
}

// Calls `use` with the profile as a compile-time constant.
template <int Number = 0, class Use>
JMMD_INLINE void with_profile(Profile kind, Use use) {
  constexpr auto kKind = static_cast<Profile>(Number);
  if (kind == kKind) return use(std::integral_constant<Profile, kKind>());
  if constexpr (kKind != Profile::kConstant) with_profile<Number + 1>(kind, use);
}

}  // namespace jmmd
