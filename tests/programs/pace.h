/* Shared by the C programs, which all end by themselves after two minutes. */
#include <stdio.h>
#include <time.h>

enum { LIFETIME = 120 };

/* Prints `ready` when first called, and counts from then. */
static double elapsed(void)
{
    static double start;
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    double now = t.tv_sec + t.tv_nsec / 1e9;
    if (!start) {
        start = now;
        puts("ready");
        fflush(stdout);
    }
    return now - start;
}
