// NumPy's sort order, exact between any two types, and needles turned into cuts through the keys.
#pragma once
#include "common.cuh"

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T real, imag;
};

// The top half of a float32. Searching needs no more of it than the two conversions.
struct BFloat16 {
  u16 bits;

  BFloat16() = default;
  __device__ explicit BFloat16(float x) : bits(x != x ? 0x7fff : __float_as_uint(x) >> 16) {}
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_pair = false;
template <class T> constexpr bool is_pair<Pair<T>> = true;
template <class T> constexpr bool is_integer = T(0.5) == 0;
template <class T> constexpr bool is_integer<Pair<T>> = false;
template <> constexpr bool is_integer<__half> = false;
template <> constexpr bool is_integer<BFloat16> = false;

template <int BYTES> struct Unsigned;
template <> struct Unsigned<1> { using type = u8; };
template <> struct Unsigned<2> { using type = u16; };
template <> struct Unsigned<4> { using type = u32; };
template <> struct Unsigned<8> { using type = u64; };
template <class T> using Bits = typename Unsigned<sizeof(T)>::type;

template <class T> constexpr T largest = Bits<T>(-1) >> (T(-1) < 0);
template <class T> constexpr T smallest = T(~largest<T>);

template <class To, class From>
__device__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// 16-bit floats are compared as float32, which holds them exactly.
template <class T> __device__ T widened(T x) { return x; }
__device__ inline float widened(__half x) { return __half2float(x); }
__device__ inline float widened(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }

// A real number among pairs is (x, 0).
template <class T> __device__ auto real_part(T x) { return widened(x); }
template <class T> __device__ T real_part(Pair<T> x) { return x.real; }
template <class T> __device__ float imag_part(T) { return 0; }
template <class T> __device__ T imag_part(Pair<T> x) { return x.imag; }

template <class T> __device__ bool is_nan(T x) { return x != x; }

// Sorted keys come in four groups: no NaN, then (x, NaN), (NaN, y) and (NaN, NaN).
template <class T> __device__ int nan_group(T x) { return 2 * is_nan(real_part(x)) + is_nan(imag_part(x)); }

// The sign of a - b, without rounding either of them; 0 if one is NaN.
template <class A, class B>
__device__ int sign(A a, B b) {
  if constexpr (is_integer<A> && is_integer<B>) {
    bool a_negative = i64(a) < 0 && A(-1) < 0, b_negative = i64(b) < 0 && B(-1) < 0;
    return a_negative != b_negative ? b_negative - a_negative : (u64(a) > u64(b)) - (u64(a) < u64(b));
  } else if constexpr (is_integer<A>) {
    // Rounding keeps the order, so only a tie needs a second look, and then b is a whole number.
    if (B(a) != b) return sign(B(a), b);
    return b >= B(largest<A> / 2 + 1) * 2 ? -1 : sign(a, A(b));
  } else if constexpr (is_integer<B>) {
    return -sign(b, a);
  } else {
    return (a > b) - (a < b);
  }
}

// Negative, zero or positive as a sorts before b, with it or after it.
template <class A, class B>
__device__ int compare(A a, B b) {
  if (int by_group = nan_group(a) - nan_group(b)) return by_group;
  if (int by_real = sign(real_part(a), real_part(b))) return by_real;
  return sign(imag_part(a), imag_part(b));
}

// A value of the key type with no other between it and x.
template <class Key, class T>
__device__ Key nearest(T x) {
  if constexpr (is_pair<Key>) {
    Key key{decltype(Key::real)(real_part(x)), decltype(Key::real)(imag_part(x))};
    // Once the real part is rounded, x lies beyond every pair that shares it.
    int rounded = sign(real_part(x), key.real);
    if (rounded && !is_nan(key.imag)) key.imag = rounded * infinity();
    return key;
  } else if constexpr (is_pair<T>) {
    return nearest<Key>(is_nan(x.imag) ? x.imag : x.real);
  } else if constexpr (is_integer<Key>) {
    if (compare(x, largest<Key>) >= 0) return largest<Key>;
    return compare(x, smallest<Key>) <= 0 ? smallest<Key> : Key(widened(x));
  } else {
    return Key(decltype(widened(Key()))(widened(x)));
  }
}

// A place between two values of the key type. A search counts the keys that precede it.
// For real keys it is held so that this test is one instruction.
template <class Key>
struct Cut {
  Key limit;
  bool after_all;  // no limit would do: every key precedes the cut

  __device__ bool follows(Key key) const {
    if constexpr (is_integer<Key>) return key < limit;
    else return widened(key) <= widened(limit);
  }

  // Just below `value`, or just above it.
  __device__ static Cut beside(Key value, bool above) {
    if constexpr (is_integer<Key>) {
      return {Key(Bits<Key>(value) + above), above && value == largest<Key>};
    } else {
      if (is_nan(widened(value))) return {Key(infinity()), above};
      if (above) return {value, false};
      // The next float down. Below -inf that is a NaN, which no key precedes.
      Bits<Key> bits = bit_cast<Bits<Key>>(value), minus = Bits<Key>(1) << (8 * sizeof(Key) - 1);
      return {bit_cast<Key, Bits<Key>>(widened(value) > 0 ? bits - 1 : (bits | minus) + 1), false};
    }
  }
};

template <class T>
struct Cut<Pair<T>> {
  Pair<T> limit;
  bool above;
  static constexpr bool after_all = false;

  __device__ bool follows(Pair<T> key) const {
    // Written so that two NaNs in the same part tie.
    bool by_imag = !(key.imag > limit.imag) & (above | (key.imag < limit.imag));
    bool by_fields = (key.real < limit.real) | (!(key.real > limit.real) & by_imag);
    return nan_group(key) < nan_group(limit) + by_fields;
  }

  __device__ static Cut beside(Pair<T> value, bool above) { return {value, above}; }
};

// The cut before the keys that equal the needle or, for an upper bound, after them.
template <class Key, class Needle>
__device__ Cut<Key> cut_at(Needle needle, bool upper) {
  if constexpr (is_same<Key, Needle>) {
    return Cut<Key>::beside(needle, upper);
  } else {
    Key key = nearest<Key>(needle);
    return Cut<Key>::beside(key, compare(needle, key) + upper > 0);
  }
}

// How far x lies on the way from low to high, from 0 to 1. It is rough, and 0 throughout where an end is not finite,
// but it never falls as x grows. Integers may be moved `back` by less than one.
template <class T>
__device__ float fraction_of(T low, T high, T x, float back = 0) {
  if constexpr (is_pair<T>) {
    if (nan_group(high)) return 0;
    return low.real == high.real ? fraction_of(low.imag, high.imag, x.imag)
                                   : fraction_of(low.real, high.real, x.real);
  } else if constexpr (is_integer<T>) {
    using U = Bits<T>;
    return __saturatef(__fdividef(float(U(U(x) - U(low))) - back, U(U(high) - U(low))));
  } else {
    return __saturatef(__fdividef(widened(x) - widened(low), widened(high) - widened(low)));  // NaN becomes 0
  }
}

// A cut through integers lies half a step below its limit.
template <class T>
__device__ float fraction_of(T low, T high, Cut<T> cut) { return fraction_of(low, high, cut.limit, 0.5f); }
