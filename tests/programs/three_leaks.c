/* Leaks 2, 1 and 0.5 MiB a second at three lines, in blocks of the three sizes given, while a churn
 * of random sizes runs flat out. The churn extends the heap, and the leaks fill its holes. */
#include "pace.h"
#include <stdlib.h>
#include <string.h>

static void *volatile sink;
#define KEEP(block, size) (sink = memset(block, 1, size))

__attribute__((noinline)) static void fast(size_t size) { KEEP(malloc(size), size); } // @fast
__attribute__((noinline)) static void medium(size_t size) { KEEP(calloc(1, size), size); } // @medium
__attribute__((noinline)) static void slow(size_t size)
{
    void *block;
    if (!posix_memalign(&block, 16, size)) KEEP(block, size); // @slow
}

__attribute__((noinline)) static void churn(void)
{
    static char *held[512];
    int slot = rand() % 512, size = 16 + rand() % (rand() % 4 ? 512 : 16384);
    free(held[slot]);
    KEEP(held[slot] = malloc(size), size); // @churn
}

int main(int, char **argv)
{
    void (*leak[])(size_t) = {fast, medium, slow};
    double rate[] = {2 << 20, 1 << 20, 1 << 19}, leaked[3] = {0};
    size_t size[] = {atol(argv[1]), atol(argv[2]), atol(argv[3])};
    for (double now; (now = elapsed()) < LIFETIME;) {
        for (int i = 0; i < 50; i++)
            churn();
        for (int i = 0; i < 3; i++)
            for (; leaked[i] < now * rate[i]; leaked[i] += size[i])
                leak[i](size[i]);
    }
}
