// What the emulated card offers to kernels that g++ has compiled.
#pragma once
#include <cstring>

struct Dim { unsigned x; };
extern Dim threadIdx, blockIdx, gridDim;

namespace machine {
enum Instruction { SHUFFLE, LOAD_MATRICES, MULTIPLY_ADD };

extern unsigned char shared[];
extern int bug;  // which planted bug is switched on, in a build that has them

void barrier(int line);
// Runs once all 32 lanes have come to it.
void warp_wide(Instruction instruction, void* out, const void* a, const void* b);
void start_copy(void* to, const void* from);
void group_copies();
void finish_older_copies();
void count_atomic(int bytes);

template <class To, class From>
To bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}
}  // namespace machine
