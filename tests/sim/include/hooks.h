// The calls from a simulated lane into the simulator. src/lane.rs mirrors Hooks, and
// src/instructions.rs mirrors Registers and, in the same order, Instruction.
#pragma once

#include <cstdint>

namespace sim {

enum class Instruction : uint32_t {
  kUniform,
  kBallot,
  kPermuteAcrossRows,
  kTranspose,
  kMfma32x32x4Bf16,
  kMfma32x32x8F16,
  kMfma32x32x8Bf16,
  kMfma32x32x16F16,
  kMfma32x32x16Bf16,
  kWmma16x16x16F16,
  kWmma16x16x16Bf16,
  kWmmaGfx12F16,
  kWmmaGfx12Bf16,
  kMfma16x16x4F32,
  kFromQuad,
  kShuffleXor,
  kTransposeMatrices,
  kMma16x8x16F16,
  kMma16x8x16Bf16,
  kMfma32x32x16Fp8,
  kMfma32x32x64Fp8,
  kWmmaGfx12Fp8,
  kWgmma,
};

// One lane's operands. The result replaces `c`.
struct Registers {
  uint32_t a[8], b[8], c[16];
};

// A block's LDS, as far as a lane may read it without asking. src/lds.rs mirrors this.
struct SharedLds {
  const uint32_t* words;
  const bool* is_shared;  // For each word.
  uint64_t count;
};

struct Hooks {
  uint32_t (*thread_index)();
  uint32_t (*block_index)(uint32_t axis);
  void (*barrier)(uint32_t line);
  void (*execute)(Instruction, Registers*);
  void (*check_global)(uint64_t address, uint32_t bytes, uint32_t alignment);
  void (*lds_allocate)(uint32_t bytes);
  const SharedLds* (*shared_lds)();
  void (*lds_read)(uint32_t offset, uint32_t bytes, void* to);
  void (*lds_write)(uint32_t offset, uint32_t bytes, const void* from);
  void (*lds_write_async)(uint32_t offset, const void* chunk);
  void (*wait_for_async_writes)();
  void (*lds_publish)();
  uint32_t (*lds_read_published)(uint32_t offset);
};

inline Hooks hooks;

}  // namespace sim

extern "C" __attribute__((visibility("default"))) void sim_connect(const sim::Hooks* hooks) {
  sim::hooks = *hooks;
}
