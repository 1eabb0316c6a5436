/* A small library with symbols, unwind tables, line tables and an inlined call, to be damaged. */
void elsewhere(volatile char *);

static inline __attribute__((always_inline)) void inlined(volatile char *bytes)
{
    elsewhere(bytes);
    bytes[1]++;
}

/* Its frame is found through the frame pointer. */
__attribute__((noinline)) void sized(int size)
{
    volatile char bytes[size];
    inlined(bytes);
}

/* Its frame is found through a DWARF expression. */
__attribute__((noinline)) void aligned(int size)
{
    _Alignas(64) volatile char fixed[64];
    volatile char bytes[size];
    elsewhere(fixed);
    elsewhere(bytes);
}

int outer(int size)
{
    sized(size);
    aligned(size);
    return size;
}
