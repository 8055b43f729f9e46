// Loads and stores of single elements whose type is known only at run time, for the utility
// kernels.
#pragma once

#include "base/params.h"
#include "tile/config.h"

namespace flash {

// Of fp16, bf16 or fp32.
FLASH_INLINE float load(Format format, u64 address) {
  if (format == kFp32) return global_load<float>(address);
  const u32 bits = global_load<u16>(address);
  return format == kFp16 ? Arch::widen(fp16{}, bits, 0) : Arch::widen(bf16{}, bits, 0);
}

FLASH_INLINE void store(Format format, u64 address, float value) {
  if (format == kFp32) return global_store(address, value);
  const u32 pair = format == kFp16 ? Arch::round(fp16{}, value, 0)
                                   : Arch::round(bf16{}, canonical_nan(value), 0);
  global_store(address, u16(pair));
}

}  // namespace flash
