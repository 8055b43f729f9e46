// Macros that define the attention kernels of one compilation, for its FLASH_DTYPE,
// FLASH_HEAD_DIM and FLASH_VALUE_DIM.
#pragma once

#include "block/work.h"

// The second macro expands its arguments before the first pastes them.
#define PASTE_SYMBOL(pass, dtype, head_dim, suffix) flash_##pass##_##dtype##_d##head_dim##suffix
#define SYMBOL(pass, dtype, head_dim, suffix) PASTE_SYMBOL(pass, dtype, head_dim, suffix)

// As FLASH_KERNEL, for a name that is a macro.
#define NAMED_KERNEL(name, ...) FLASH_KERNEL(name, __VA_ARGS__)

#define KERNEL(name, Argument, C, body)                                                           \
  FLASH_KERNEL(name, Argument, C::kThreads, C::kPolicy.waves_per_simd, C::kBlockRows, C::kSlices, \
               C##Memory<C>::kBytes) {                                                            \
    if (block_index(p.grid) < p.grid.blocks) body<C>(p);                                          \
  }

// Defines flash_<pass>_<dtype>_d<head dim><suffix>, which runs body<C>. The name C also selects the
// pass and the size of LDS: `Forward` gives Pass::kForward and ForwardMemory.
#define ATTENTION_KERNEL(pass, suffix, Argument, C, general, body)                     \
  using C = Config<FLASH_DTYPE, FLASH_HEAD_DIM, FLASH_VALUE_DIM, Pass::k##C, general>; \
  KERNEL(SYMBOL(pass, FLASH_DTYPE, FLASH_HEAD_DIM, suffix), Argument, C, body)
