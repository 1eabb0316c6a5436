// Stands in for the libc10.so of an older PyTorch, whose allocator reports its totals as signed numbers.
#include <cstdint>

namespace c10 {
struct Device {
    int8_t type, index;
};

volatile int64_t latest;

void reportMemoryUsageToProfiler(void *, int64_t, int64_t allocated, int64_t, Device) { latest = allocated; }
}
