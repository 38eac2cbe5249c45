// A card made of fibers, as hostile as CUDA's rules allow: blocks, warps and lanes run in shuffled order, a
// warp runs as far ahead as barriers let it, and memory holds rubbish until it is written or a copy is awaited.
#include "machine.h"

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

Dim threadIdx, blockIdx, gridDim;

namespace machine {
alignas(1024) unsigned char shared[100 << 10];
int bug;
extern "C" {
long wide_atomics, products;  // for tests to read; the first counts 64-bit ones, which are global
long copied_bytes, watched_start, watched_stop;  // to shared memory, from between those two addresses
}

namespace {
enum Status { OK = 0, BAD_ADDRESS = 700, BAD_INSTRUCTION = 715, MISALIGNED = 716 };  // CUDA's own codes
enum State { READY, AT_INSTRUCTION, AT_BARRIER, DONE };
constexpr int MOST_THREADS = 128, STACK = 64 << 10;

#ifdef __x86_64__  // swapcontext makes a system call, and is ten times slower
typedef void* Context;
__attribute__((naked, noipa)) void switch_to(Context*, Context*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
void prepare(Context* context, char* stack, void (*entry)()) {
  void** top = (void**)(stack + STACK) - 2;
  *top = (void*)entry;
  *context = top - 6;
}
#else
typedef ucontext_t Context;
void switch_to(Context* from, Context* to) { swapcontext(from, to); }
void prepare(Context* context, char* stack, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = STACK;
  makecontext(context, entry, 0);
}
#endif

struct Thread {
  Context context;
  State state;
  int where;  // the barrier's line, or the instruction
  void* out;
  const void *a, *b;
  std::vector<std::pair<void*, const void*>> copies;
  size_t grouped, older;  // how many of those are in any group, and in one that is not the newest
  alignas(64) char stack[STACK];
} threads[MOST_THREADS], *running;

Context scheduler;
sigjmp_buf on_fault;
size_t shared_bytes;
void (*kernel)(void**);
void** arguments;
std::mt19937 shuffler;

[[noreturn]] void fail(int status) { siglongjmp(on_fault, status); }

void pause(State state, int where) {
  running->state = state;
  running->where = where;
  switch_to(&running->context, &scheduler);
}

void check_shared(const void* piece) {
  if ((uintptr_t)piece % 16) fail(MISALIGNED);
  if (piece < shared || (const unsigned char*)piece + 16 > shared + shared_bytes) fail(BAD_ADDRESS);
}

float power_below(float value) { return bits<float>(bits<uint32_t>(value) & 0x7f800000); }

// The fragments of mma.m16n8k16 in the PTX ISA, summed as Khattak and Mikaitis (arXiv 2512.07004) found
// Hopper to: terms are aligned to the largest exponent, cut to 25 bits, added, and the sum is truncated.
void multiply_add(Thread* warp) {
  products += 16 * 8 * 16;
  uint32_t any = 0;
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 4; i++) any |= ((const uint32_t*)warp[lane].a)[i];
  if (!any) return;  // padding columns
  float a[16][16], b[16][8], b_powers[16][8], c[16][8];
  auto sum_of = [&](int lane, int i) -> float& { return c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]; };
  for (int lane = 0; lane < 32; lane++) {
    int line = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < 8; i++) a[line + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = ((const _Float16*)warp[lane].a)[i];
    for (int i = 0; i < 4; i++) {
      float value = b[pair + i % 2 + i / 2 * 8][line] = ((const _Float16*)warp[lane].b)[i];
      b_powers[pair + i % 2 + i / 2 * 8][line] = power_below(value);
      sum_of(lane, i) = ((float*)warp[lane].out)[i];
    }
  }
  for (int row = 0; row < 16; row++) {
    float up[8];
    int32_t terms[8] = {};
    for (int n = 0; n < 8; n++) up[n] = std::max(power_below(c[row][n]), 0x1p-100f);
    for (int k = 0; k < 16; k++)
      for (int n = 0; n < 8; n++) up[n] = std::max(up[n], power_below(a[row][k]) * b_powers[k][n]);
    for (int n = 0; n < 8; n++) up[n] = 0x1p25f / up[n];
    int64_t total[8];
    for (int n = 0; n < 8; n++) total[n] = int32_t(c[row][n] * up[n]);
    for (int k = 0; k < 16; k++)
      for (int n = 0; n < 8; n++) terms[n] += int32_t(a[row][k] * b[k][n] * up[n]);
    for (int n = 0; n < 8; n++)
      c[row][n] = bits<double>(bits<uint64_t>(double(total[n] + terms[n]) / up[n]) & ~0x1fffffffull);
  }
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 4; i++) ((float*)warp[lane].out)[i] = sum_of(lane, i);
}

void execute(Thread* warp) {
  if (warp->where == MULTIPLY_ADD) return multiply_add(warp);
  for (int lane = 0; lane < 32; lane++) {
    if (warp->where == SHUFFLE) {
      memcpy(warp[lane].out, warp[lane ^ *(const int*)warp[lane].b].a, 8);
      continue;
    }
    check_shared(warp[lane].a);
    for (int matrix = 0; matrix < 4; matrix++)
      memcpy((char*)warp[lane].out + 4 * matrix, (const char*)warp[8 * matrix + lane / 4].a + lane % 4 * 4, 4);
  }
}

bool together(Thread* first, int count) {
  return std::all_of(first, first + count, [&](Thread& t) { return t.state == first->state && t.where == first->where; });
}

void run_warp(Thread* warp) {
  for (unsigned flip = shuffler() % 32;;) {
    for (unsigned lane = 0; lane < 32; lane++) {
      running = warp + (lane ^ flip);
      threadIdx.x = running - threads;
      switch_to(&scheduler, &running->context);
    }
    if (!together(warp, 32)) fail(BAD_INSTRUCTION);
    if (warp->state != AT_INSTRUCTION) return;
    execute(warp);
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

void run_block(unsigned size) {
  memset(shared, 0xff, shared_bytes);
  for (Thread* thread = threads; thread < threads + size; thread++) {
    thread->copies.clear();
    thread->grouped = thread->older = 0;
    prepare(&thread->context, thread->stack, [] { kernel(arguments), pause(DONE, 0); });
  }
  do {
    for (unsigned warp : shuffled(size / 32)) run_warp(threads + 32 * warp);
    if (!together(threads, size)) fail(BAD_INSTRUCTION);
  } while (threads->state != DONE);
}
}  // namespace

void barrier(int line) { pause(AT_BARRIER, line); }

void warp_wide(Instruction instruction, void* out, const void* a, const void* b) {
  running->out = out, running->a = a, running->b = b;
  pause(AT_INSTRUCTION, instruction);
}

void start_copy(void* to, const void* from) {
  check_shared(to);
  if ((uintptr_t)from % 16) fail(MISALIGNED);
  memset(to, 0xff, 16);
  running->copies.push_back({to, from});
  if (watched_start <= (long)from && (long)from < watched_stop) copied_bytes += 16;
}

void group_copies() { running->older = running->grouped, running->grouped = running->copies.size(); }

void finish_older_copies() {
  auto first = running->copies.begin(), end = first + running->older;
  for (auto copy = first; copy < end; copy++) memcpy(copy->first, copy->second, 16);
  running->copies.erase(first, end);
  running->grouped -= running->older, running->older = 0;
}

void count_atomic(int bytes) { wide_atomics += bytes == 8; }

// Returns CUDA's status. Allocations end at a forbidden page, so an overrun is a signal, as it is on a card.
extern "C" int launch(void (*body)(void**), void** args, unsigned blocks, unsigned size, size_t bytes, int planted) {
  if (size > MOST_THREADS || size % 32 || bytes > sizeof shared) return BAD_INSTRUCTION;
  kernel = body, arguments = args, gridDim.x = blocks, shared_bytes = bytes, bug = planted;
  struct sigaction ours = {}, theirs;
  ours.sa_handler = [](int) { fail(BAD_ADDRESS); };
  sigaction(SIGSEGV, &ours, &theirs);
  int status = sigsetjmp(on_fault, 1);
  if (status == OK)
    for (unsigned block : shuffled(blocks)) blockIdx.x = block, run_block(size);
  sigaction(SIGSEGV, &theirs, nullptr);
  return status;
}

extern "C" void reseed() { shuffler.seed(0); }
}  // namespace machine
