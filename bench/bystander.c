/* For each line of input, prints the nanoseconds that a system call and a page fault take (each the
 * best of many batches), and the slowest of the forks made in ten seconds, in milliseconds. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 1000, PAGE = 4096 };

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

static void keep_least(double *least, double value) { *least = value < *least ? value : *least; }

int main(void)
{
    setlinebuf(stdout);
    for (puts("ready"); getchar() != EOF;) {
        double call = 1e9, fault = 1e9, fork_negated = 0;
        for (double end = now() + 10e9; now() < end; usleep(2000)) {
            double start = now();
            for (int number = 0; number < BATCH; number++)
                syscall(SYS_getppid);
            keep_least(&call, (now() - start) / BATCH);

            volatile char *pages = mmap(NULL, 256 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            start = now();
            for (int number = 0; number < 256; number++)
                pages[number * PAGE] = 1;
            keep_least(&fault, (now() - start) / 256);
            munmap((void *)pages, 256 * PAGE);

            start = now();
            if (fork() == 0)
                _exit(0);
            keep_least(&fork_negated, start - now());
            wait(NULL);
        }
        printf("costs %f %f %f\n", call, fault, -fork_negated / 1e6);
    }
}
