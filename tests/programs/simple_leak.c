/* Keeps 4 MiB a second at one line, beside temporaries of other sizes. With an argument, it first
 * installs a seccomp filter that kills it on the system call that return probes make. */
#include "confine.h"
#include "pace.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *volatile sink;

__attribute__((noinline)) void remember(void) { sink = memset(malloc(16384), 1, 16384); } // @leak

__attribute__((noinline)) void compute(int size)
{
    sink = memset(malloc(size), 1, size);
    free(sink);
}

int main(int argc, char **)
{
    if (argc > 1 && confine())
        return 1;
    for (int step = 0; elapsed() < LIFETIME; step++) {
        compute(40 + step % 20 * 50);
        remember();
        while (elapsed() < step / 256.0)
            usleep(1000);
    }
}
