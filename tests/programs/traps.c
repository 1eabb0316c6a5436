/* traps PID          prints how many bytes of the process's libc code differ from the file's
 * traps PID VICTIM   waits until some do, and then kills VICTIM */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    char path[512], line[1024];
    unsigned long start = 0, end = 0, offset = 0;
    snprintf(path, sizeof path, "/proc/%s/maps", argv[1]);
    for (FILE *maps = fopen(path, "r"); !start && fgets(line, sizeof line, maps);)
        if (strstr(line, " r-xp ") && strstr(line, "/libc.so"))
            sscanf(line, "%lx-%lx %*s %lx %*s %*s %511s", &start, &end, &offset, path);
    char *stored = malloc(end - start), *running = malloc(end - start);
    if (pread(open(path, O_RDONLY), stored, end - start, offset) <= 0)
        return 1;
    snprintf(path, sizeof path, "/proc/%s/mem", argv[1]);
    for (int memory = open(path, O_RDONLY); pread(memory, running, end - start, start) > 0; usleep(20000)) {
        int changed = 0;
        for (unsigned long at = 0; at < end - start; at++)
            changed += stored[at] != running[at];
        if (argc == 2)
            return printf("%d\n", changed) < 0;
        /* With this many in place, the window is recording. */
        if (changed >= 5)
            return kill(atoi(argv[2]), SIGKILL);
    }
    return 1;
}
