/* Keeps 1 MiB a second through each function of the malloc family. All are written to on one line,
 * and all are the same size, so only tracing the calls can tell them apart. */
#include "pace.h"
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SIZE = 8192, HZ = 128 };
static void *volatile sink;

int main(void)
{
    for (int step = 0; elapsed() < LIFETIME; step++) {
        void *volatile scratch = memset(malloc(100000), 1, 100000); // @scratch
        free(scratch);
        void *volatile small = malloc(24), *blocks[6];
        blocks[0] = malloc(SIZE); // @malloc
        blocks[1] = calloc(SIZE / 8, 8); // @calloc
        blocks[2] = realloc(small, SIZE); // @realloc
        blocks[3] = aligned_alloc(16, SIZE); // @aligned_alloc
        blocks[4] = memalign(16, SIZE); // @memalign
        if (posix_memalign(&blocks[5], 16, SIZE)) // @posix_memalign
            return 1;
        for (int i = 0; i < 6; i++)
            sink = memset(blocks[i], 1, SIZE);
        while (elapsed() < (double)step / HZ)
            usleep(1000);
    }
}
