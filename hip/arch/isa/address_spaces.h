// Plain loads and stores. Clang numbers global memory and LDS alike for AMD and NVIDIA.
#pragma once

#include "base/basics.h"

namespace flash {

using Lds = __attribute__((address_space(3))) char*;
template <class T>
using Global = __attribute__((address_space(1))) T;

template <class T>
FLASH_INLINE T global_load(u64 address) {
  return *(const Global<T>*)address;
}

// For memory that no kernel is writing, at an address that all lanes share. On AMD this is a scalar
// load, which does not queue up behind a tile that is being fetched.
template <class T>
FLASH_INLINE T uniform_load(u64 address) {
#if defined(__AMDGCN__)
  return *(const __attribute__((address_space(4))) T*)address;
#else
  return global_load<T>(address);
#endif
}

template <class T>
FLASH_INLINE void global_store(u64 address, T value) {
  *(Global<T>*)address = value;
}

template <class T>
FLASH_INLINE T lds_load(Lds address) {
  return *(const __attribute__((address_space(3), may_alias)) T*)address;
}

template <class T>
FLASH_INLINE void lds_store(Lds address, T value) {
  *(__attribute__((address_space(3), may_alias)) T*)address = value;
}

}  // namespace flash
