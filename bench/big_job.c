/* 8 GiB, shared with 64 forked workers. Each process maps and unmaps a page every 20 ms, and times it.
 * For each line of input, prints the seconds that all of them have lost to calls that blocked, and
 * the longest such call since the last line. The first argument makes it keep 4 MiB a second. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { WORKERS = 64 };
static void *volatile sink;

static void *map(size_t bytes, int flags) { return mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0); }

static long microseconds(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000 + t.tv_nsec / 1000;
}

static void step(long *lost)
{
    long start = microseconds();
    munmap(map(4096, MAP_PRIVATE), 4096);
    long taken = microseconds() - start;
    if (taken > 5000) {
        __atomic_fetch_add(&lost[0], taken, __ATOMIC_RELAXED);
        lost[1] = taken > lost[1] ? taken : lost[1];
    }
    usleep(20000);
}

int main(int argc, char **)
{
    long *lost = map(4096, MAP_SHARED);
    char *data = map(8UL << 30, MAP_PRIVATE);
    madvise(data, 8UL << 30, MADV_NOHUGEPAGE);
    memset(data, 1, 8UL << 30);
    for (int number = 0; number < WORKERS; number++)
        if (fork() == 0)
            for (;;)
                step(lost);
    setlinebuf(stdout);
    for (puts("ready");; step(lost)) {
        if (argc > 1)
            sink = memset(malloc(84000), 1, 84000);
        if (poll(&(struct pollfd){.events = POLLIN}, 1, 0) && getchar() != EOF) {
            printf("lost %f %f\n", lost[0] / 1e6, lost[1] / 1e6);
            lost[1] = 0;
        }
    }
}
