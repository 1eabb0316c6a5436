/* traps PID                 prints how many bytes of the process's libc code differ from the file's
 * traps PID DAEMON MOMENT   kills DAEMON while a window is `opening`, `open` or `closing` */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* To either side of malloc. A look at this much is quick enough to hit a call that is under way. */
#define NEAR_MALLOC 8192

struct code {
    unsigned long start, end, offset;
    char path[512];
};

static struct code libc_of(const char *pid)
{
    struct code code = {0};
    char line[1024];
    snprintf(line, sizeof line, "/proc/%s/maps", pid);
    for (FILE *maps = fopen(line, "r"); !code.start && fgets(line, sizeof line, maps);)
        if (strstr(line, " r-xp ") && strstr(line, "/libc.so"))
            sscanf(line, "%lx-%lx %*s %lx %*s %*s %511s", &code.start, &code.end, &code.offset, code.path);
    return code;
}

static unsigned long start, length;
static char *stored, *running;
static int memory;

static int changed(void)
{
    int count = 0;
    if (pread(memory, running, length, start) != (long)length)
        exit(1);
    if (memcmp(stored, running, length))
        for (unsigned long at = 0; at < length; at++)
            count += stored[at] != running[at];
    return count;
}

int main(int argc, char **argv)
{
    struct code job = libc_of(argv[1]);
    unsigned long skipped = argc == 2 ? 0 : (unsigned long)malloc - libc_of("self").start - NEAR_MALLOC;
    start = job.start + skipped, length = argc == 2 ? job.end - job.start : 2 * NEAR_MALLOC;
    stored = malloc(length), running = malloc(length);
    if (pread(open(job.path, O_RDONLY), stored, length, job.offset + skipped) <= 0)
        return 1;
    snprintf(job.path, sizeof job.path, "/proc/%s/mem", argv[1]);
    memory = open(job.path, O_RDONLY);
    if (argc == 2)
        return printf("%d\n", changed()) < 0;

    while (changed())
        ;
    for (int before = 0, now, alike = 0;; before = now) {
        now = changed();
        alike = now == before ? alike + 1 : 0;
        int is_time = !strcmp(argv[3], "opening") ? now > before : !strcmp(argv[3], "open") ? alike == 100 : now < before;
        if (now && is_time)
            return kill(atoi(argv[2]), SIGKILL);
    }
}
