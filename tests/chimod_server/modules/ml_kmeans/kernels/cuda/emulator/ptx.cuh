// Stands in for the product's ptx.cuh, the only text that the emulator does not run.
DEV void* shared_memory() { return machine::shared; }
using machine::finish_older_copies;
using machine::group_copies;
using machine::start_copy;
DEV void load_matrices(u32* out, const void* row) { machine::warp_wide(machine::LOAD_MATRICES, out, row, nullptr); }
DEV void multiply_add(float* c, const u32* a, const u32* b) { machine::warp_wide(machine::MULTIPLY_ADD, c, a, b); }
DEV u16 to_half(float value) { return machine::bits<u16>((_Float16)value); }
DEV float from_half(u16 half) { return machine::bits<_Float16>(half); }
