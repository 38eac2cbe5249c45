// The part of CUDA C++ that the kernels use, for g++.
#include <math.h>

#include "machine.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __syncthreads() machine::barrier(__LINE__)

struct alignas(16) float4 { float x, y, z, w; };

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }
inline int __ffs(int value) { return __builtin_ffs(value); }
inline float __uint_as_float(unsigned value) { return machine::bits<float>(value); }
inline unsigned __float_as_uint(float value) { return machine::bits<unsigned>(value); }
inline double __longlong_as_double(long long value) { return machine::bits<double>(value); }
inline long long __double_as_longlong(double value) { return machine::bits<long long>(value); }
inline float __double2float_ru(double value) { return (float)value < value ? nextafterf(value, INFINITY) : value; }

template <class T> T atomicAdd(T* at, T value) {
  machine::count_atomic(sizeof(T));
  T before = *at;
  *at += value;
  return before;
}
template <class T> void atomicMax(T* at, T value) { *at = max(*at, value); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  unsigned long long mine = machine::bits<unsigned long long>(value), theirs;
  machine::warp_wide(machine::SHUFFLE, &theirs, &mine, &distance);
  return machine::bits<T>(theirs);
}

// A kernel as the driver calls it, and the size of each of its parameters.
template <class... Records>
void call(void (*kernel)(Records...), void** arguments) {
  struct Call { Call(void (*kernel)(Records...), Records... records) { kernel(records...); } };
  Call{kernel, *(Records*)*arguments++...};  // braces fix the order
}
template <class... Records>
const int* sizes(void (*)(Records...)) {
  static const int each[] = {sizeof(Records)..., 0};
  return each;
}
#define EXPORT(kernel)                                                          \
  extern "C" void call_##kernel(void** arguments) { call(kernel, arguments); } \
  extern "C" const int* sizes_##kernel() { return sizes(kernel); }
