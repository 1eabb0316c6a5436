/* Keeps 4 MiB a second at one line, beside temporaries of other sizes. With an argument, it first
 * installs a seccomp filter that kills it on the system call that return probes make. */
#include "pace.h"
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static void *volatile sink;

__attribute__((noinline)) void remember(void) { sink = memset(malloc(16384), 1, 16384); } // @leak

__attribute__((noinline)) void compute(int size)
{
    sink = memset(malloc(size), 1, size);
    free(sink);
}

static int confine(void)
{
    /* Spelled out because musl comes without the kernel's headers. */
    struct { unsigned short code; unsigned char yes, no; unsigned value; } filter[] = {
        {0x20, 0, 0, 0}, {0x15, 0, 1, 335}, {0x06, 0, 0, 0x80000000}, {0x06, 0, 0, 0x7fff0000}};
    struct { unsigned short length; void *filter; } program = {4, filter};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program);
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
