// Vectors of the build's float type and width, and the few functions that the sums need of them.
//
// Every source here is compiled once for each JMMD_REAL and JMMD_VECTOR_BYTES, into a library of
// its own. So no code for a wide vector can be linked into a build for a narrow one.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define JMMD_INLINE inline __attribute__((always_inline))

namespace jmmd {

using Real = JMMD_REAL;
using Index = std::int64_t;
using Limits = std::numeric_limits<Real>;
constexpr bool kFloat32 = sizeof(Real) == 4;
using Bits = std::conditional_t<kFloat32, std::int32_t, std::int64_t>;  // as wide as a Real

typedef Real Vec __attribute__((vector_size(JMMD_VECTOR_BYTES)));
typedef Bits BitVec __attribute__((vector_size(JMMD_VECTOR_BYTES)));
constexpr int kLanes = sizeof(Vec) / sizeof(Real);

// Rows are packed in panels, which are kAcross vectors wide.
constexpr int kAcross = 2;
constexpr int kPanel = kAcross * kLanes;

constexpr Index divided_up(Index size, Index step) { return (size + step - 1) / step; }
constexpr Index rounded_up(Index size, Index step) { return divided_up(size, step) * step; }

// Uninitialised memory that starts on a cache line.
template <class T>
class Aligned {
 public:
  Aligned() = default;
  explicit Aligned(Index size) : memory_(new char[size * sizeof(T) + kLine]) {}
  T* get() const {
    const auto address = reinterpret_cast<std::uintptr_t>(memory_.get());
    return reinterpret_cast<T*>(memory_.get() + -address % kLine);
  }

 private:
  static constexpr std::size_t kLine = 64;
  std::unique_ptr<char[]> memory_;
};

typedef Real LooseVec __attribute__((vector_size(JMMD_VECTOR_BYTES), aligned(sizeof(Real))));
typedef Bits LooseBits __attribute__((vector_size(JMMD_VECTOR_BYTES), aligned(sizeof(Bits))));

JMMD_INLINE Vec load(const Real* at) { return *reinterpret_cast<const LooseVec*>(at); }
JMMD_INLINE BitVec load(const Bits* at) { return *reinterpret_cast<const LooseBits*>(at); }
JMMD_INLINE void store(Real* at, Vec value) { *reinterpret_cast<LooseVec*>(at) = value; }
JMMD_INLINE void add_to(Real* at, Vec value) { store(at, load(at) + value); }
JMMD_INLINE Vec splat(Real value) { return value - Vec{}; }

// The first `count` lanes, or all of them. The rest are 0.
JMMD_INLINE Vec load_some(const Real* at, Index count) {
  if (count >= kLanes) return load(at);
#if JMMD_VECTOR_BYTES == 64 && defined(__AVX512F__)
  const auto lanes = (1u << count) - 1;
  return kFloat32 ? (Vec)_mm512_maskz_loadu_ps(lanes, at) : (Vec)_mm512_maskz_loadu_pd(lanes, at);
#elif JMMD_VECTOR_BYTES == 32 && defined(__AVX2__)
  typedef std::int32_t Words __attribute__((vector_size(32)));
  const Words words = Words{0, 1, 2, 3, 4, 5, 6, 7} < std::int32_t(count * sizeof(Real) / 4);
  return (Vec)_mm256_maskload_ps(reinterpret_cast<const float*>(at), (__m256i)words);
#else
  Vec found = {};
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = lane < count ? at[lane] : 0;
  return found;
#endif
}

JMMD_INLINE Vec where(BitVec flags, Vec value) { return (Vec)(flags & (BitVec)value); }
JMMD_INLINE Vec absolute(Vec value) { return where(~(BitVec)splat(-0.0), value); }

// GCC makes a comparison and a blend of the plain formulas, where x86 has one instruction.
#if JMMD_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define JMMD_X86(name) _mm512_##name
#elif JMMD_VECTOR_BYTES == 32 && defined(__AVX__)
#define JMMD_X86(name) _mm256_##name
#elif JMMD_VECTOR_BYTES == 16 && defined(__SSE2__)
#define JMMD_X86(name) _mm_##name
#endif

template <class V>
JMMD_INLINE V minimum(V a, V b) {
#ifdef JMMD_X86
  if constexpr (sizeof(a[0]) == 4)
    return JMMD_X86(min_ps)(a, b);
  else
    return JMMD_X86(min_pd)(a, b);
#else
  return a < b ? a : b;
#endif
}

template <class V>
JMMD_INLINE V maximum(V a, V b) {
#ifdef JMMD_X86
  if constexpr (sizeof(a[0]) == 4)
    return JMMD_X86(max_ps)(a, b);
  else
    return JMMD_X86(max_pd)(a, b);
#else
  return a > b ? a : b;
#endif
}

template <class V>
JMMD_INLINE V root(V value) {
#ifdef JMMD_X86
  if constexpr (sizeof(value[0]) == 4)
    return JMMD_X86(sqrt_ps)(value);
  else
    return JMMD_X86(sqrt_pd)(value);
#else
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
#endif
}

// Swaps the blocks of Block lanes that lie off the diagonal of the two rows.
template <int Block, std::size_t... Lane>
JMMD_INLINE void swap_blocks(Vec& a, Vec& b, std::index_sequence<Lane...>) {
#ifdef __clang__
#define JMMD_SHUFFLE(...) __builtin_shufflevector(a, b, (__VA_ARGS__)...)
#else
#define JMMD_SHUFFLE(...) __builtin_shuffle(a, b, BitVec{Bits(__VA_ARGS__)...})
#endif
  const Vec first = JMMD_SHUFFLE(Lane & Block ? kLanes + Lane - Block : Lane);
  b = JMMD_SHUFFLE(Lane & Block ? kLanes + Lane : Lane + Block);
  a = first;
#undef JMMD_SHUFFLE
}

template <int Block = kLanes / 2>
JMMD_INLINE void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Block) continue;
    swap_blocks<Block>(square[row], square[row | Block], std::make_index_sequence<kLanes>());
  }
  if constexpr (Block > 1) transpose<Block / 2>(square);
}

// Combines all lanes, by halves.
template <int Block = kLanes / 2, class Combine>
JMMD_INLINE Real folded(Vec value, Combine combine) {
  Vec other = value;
  swap_blocks<Block>(value, other, std::make_index_sequence<kLanes>());
  if constexpr (Block > 1)
    return folded<Block / 2>(combine(value, other), combine);
  else
    return combine(value, other)[0];
}

JMMD_INLINE Real sum_of(Vec value) {
  return folded(value, [](Vec a, Vec b) { return a + b; });
}

JMMD_INLINE Real largest_of(Vec value) {
  return folded(value, [](Vec a, Vec b) { return maximum(a, b); });
}

}  // namespace jmmd
