/* traps PID          prints how many bytes of the process's libc code differ from the file's
 * traps PID DAEMON   kills DAEMON at a moment when some do */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static unsigned long start, end;
static char *stored, *running;
static int memory;

static int changed(void)
{
    int count = 0;
    if (pread(memory, running, end - start, start) <= 0)
        exit(1);
    for (unsigned long at = 0; at < end - start; at++)
        count += stored[at] != running[at];
    return count;
}

int main(int argc, char **argv)
{
    char path[512], line[1024];
    unsigned long offset = 0;
    snprintf(path, sizeof path, "/proc/%s/maps", argv[1]);
    for (FILE *maps = fopen(path, "r"); !start && fgets(line, sizeof line, maps);)
        if (strstr(line, " r-xp ") && strstr(line, "/libc.so"))
            sscanf(line, "%lx-%lx %*s %lx %*s %*s %511s", &start, &end, &offset, path);
    stored = malloc(end - start), running = malloc(end - start);
    if (pread(open(path, O_RDONLY), stored, end - start, offset) <= 0)
        return 1;
    snprintf(path, sizeof path, "/proc/%s/mem", argv[1]);
    memory = open(path, O_RDONLY);
    if (argc == 2)
        return printf("%d\n", changed()) < 0;
    /* Stopped first, so that the kill does not land inside the closing of a link: see docs/security.md. */
    for (int daemon = atoi(argv[2]);; usleep(5000)) {
        if (!changed())
            continue;
        kill(daemon, SIGSTOP);
        sleep(3);
        if (changed())
            return kill(daemon, SIGKILL);
        kill(daemon, SIGCONT);
    }
}
