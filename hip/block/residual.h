// The residual: 16 more bits of each element of the output, from which the five-product backward
// pass gets delta.
//
// It is the distance from the rounded output to a precise one, as a 16-bit integer whose unit
// follows the exponent of the rounded output. The precise output is divided by the sum of the
// rounded weights, so it is a true mean of the values, and an offset that they share comes out
// exactly. The output itself is the same whether or not there is a residual.
#pragma once

#include "block/owned_rows.h"

namespace flash {

// The rounded and the precise output are at most one and a half units in the last place apart,
// which just fits 16 bits at this unit.
template <class T>
FLASH_INLINE int log2_residual_unit(T, float rounded_out) {
  constexpr int kLowestExponent = kSame<T, fp16> ? -14 : -100;
  return max(exponent_of(rounded_out), kLowestExponent) - (kSame<T, fp16> ? 24 : 21);
}

// The residual of one element, whose precise output is `out * (1 + gap)`.
FLASH_INLINE u16 residual_of(auto type, float out, float gap) {
  const float rounded_out = Arch::widen(type, Arch::round(type, out, 0), 0);
  const float distance = fma(out, gap, out - rounded_out);
  const float units = distance * power_of_two(-log2_residual_unit(type, rounded_out));
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kShift = 0x1.8p23f, kMost = 32767;
  return bit_cast<u32>(fmin(fmax(units, -kMost), kMost) + kShift);
}

template <class C>
FLASH_INLINE void store_residual(const OwnedRows<C>& residual,
                                 const Accumulator<C, C::kSliceDim>& out, auto gap_of) {
  constexpr typename C::Element type;
  FLASH_FOR(row, C::kLaneRows) {
    const float gap = gap_of(row);
    FLASH_FOR(strip, Input<C>::kStrips) {
      Chunk chunk = {};
      FLASH_FOR(n, kChunk) {
        // Hidden from the compiler, which would otherwise keep all of the rounded output in
        // registers, having just stored it.
        const float value = bit_cast<float>(opaque(bit_cast<int>(out(row, strip * kChunk + n))));
        chunk[n / 2] |= u32(residual_of(type, value, gap)) << n % 2 * 16;
      }
      residual.store_chunk(row, strip * kChunk, chunk);
      scheduling_fence();
    }
  }
}

// The dot product of a row of the precise output with the same row of `other`, over the wave's
// columns.
template <class C>
FLASH_INLINE float dot_with_precise_output(const Params& p, const Work& work, int row,
                                           const Input<C>& other) {
  const OwnedRows<C> out(p.out, work), residual(p.residual, work);
  float bulk = 0, rest = 0;
  FLASH_FOR(strip, other.kStrips) {
    const Chunk rounded_out = out.load_chunk(row, strip * kChunk);
    const Chunk units = residual.load_chunk(row, strip * kChunk);
    FLASH_FOR(n, kChunk) {
      const float value = Arch::widen(typename C::Element{}, rounded_out[n / 2], n % 2);
      const float distance = short(units[n / 2] >> n % 2 * 16) *
                             power_of_two(log2_residual_unit(typename C::Element{}, value));
      bulk = fma(value, other(row, strip * kChunk + n), bulk);
      rest = fma(distance, other(row, strip * kChunk + n), rest);
    }
  }
  return sum_across_row(bulk + rest);
}

}  // namespace flash
