/* After a line of input: makes 100,000 short processes, a million mmap calls, or more sampled blocks
 * and pages than the kernel's maps and rings hold. Then prints `done`, and waits for another line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void *volatile sink;

int main(int, char **argv)
{
    setlinebuf(stdout);
    for (puts("ready"); getchar() != EOF; puts("done")) {
        for (int left = 100000; !strcmp(argv[1], "processes") && left--; wait(NULL))
            if (vfork() == 0)
                _exit(0);
        for (int left = 1000000; !strcmp(argv[1], "mappings") && left--;)
            munmap(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
        for (int left = 3000000; !strcmp(argv[1], "blocks") && left--;)
            sink = memset(malloc(200), 1, 200);
    }
}
