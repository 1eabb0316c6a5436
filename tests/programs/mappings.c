/* Each marked line keeps 2 MiB a second resident, in a way that a careless count gets wrong. */
#define _GNU_SOURCE
#include "pace.h"
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STEP = 256 << 10, HZ = 8, HUGE = 2 << 20, RW = PROT_READ | PROT_WRITE, ANON = MAP_PRIVATE | MAP_ANONYMOUS };
static volatile char sink;

int main(void)
{
    int zero = open("/dev/zero", O_RDONLY);
    char *growing = mmap(0, STEP, RW, ANON, -1, 0), *pool = mmap(0, 1L << 30, RW, ANON, -1, 0);
    for (long step = 1; elapsed() < LIFETIME; step++) {
        char *trimmed = mmap(0, 4 * STEP, RW, ANON, -1, 0); // @trimmed
        memset(trimmed, 1, 4 * STEP);
        munmap(trimmed + STEP / 2, 3 * STEP);
        munmap(trimmed + 1, STEP); /* fails: not aligned */

        char *replaced = mmap(0, STEP, RW, ANON, -1, 0); // @replaced
        memset(replaced, 1, STEP);
        mmap(replaced, STEP, RW, ANON | MAP_FIXED, -1, 0); // @fixed
        memset(replaced, 1, STEP);
        mmap(replaced, STEP, RW, ANON | MAP_FIXED_NOREPLACE, -1, 0); // @refused

        char *sparse = mmap(0, 64 * STEP, RW, ANON, -1, 0); // @sparse
        madvise(sparse, 64 * STEP, MADV_NOHUGEPAGE);
        memset(sparse, 1, STEP);
        for (int page = 0; page < 4 * STEP; page += 4096)
            sink = sparse[STEP + page]; /* reading maps only the zero page */

        mmap(0, STEP, RW, ANON | MAP_POPULATE, -1, 0); // @populated

        growing = mremap(growing, step * STEP, (step + 1) * STEP, MREMAP_MAYMOVE); // @remapped
        memset(growing + step * STEP, 1, STEP);

        if (read(zero, pool + step * STEP, STEP) < 0) // @read
            return 1;

        if (step % HZ == 0) {
            char *huge = mmap(0, 2 * HUGE, RW, ANON, -1, 0); // @huge
            huge += -(long)huge & (HUGE - 1);
            madvise(huge, HUGE, MADV_HUGEPAGE);
            memset(huge, 1, HUGE);
        }
        while (elapsed() < (double)step / HZ)
            usleep(1000);
    }
}
