// Threads that allocate, throw through allocating frames, fork, and check every byte.
// Prints `intact` once its input closes. With an argument, it runs under a seccomp filter.
// PAUSE_SCALE lengthens its pauses, for an emulator.
#include "confine.h"
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

static std::atomic<bool> stop;
static const int pause_scale = getenv("PAUSE_SCALE") ? atoi(getenv("PAUSE_SCALE")) : 1;

static void descend(int depth, int size)
{
    std::vector<int> values(size, depth);
    if (depth == 0)
        throw std::runtime_error(std::string(size, 'x'));
    try {
        descend(depth - 1, size + 7);
    } catch (const std::runtime_error &) {
        for (int value : values)
            if (value != depth)
                abort();
        throw;
    }
}

static void work(int size)
{
    try {
        descend(4, size);
        abort();
    } catch (const std::runtime_error &error) {
        if (error.what() != std::string(size + 28, 'x'))
            abort();
    }
}

int main(int argc, char **)
{
    if (argc > 1 && confine())
        return 1;
    std::vector<std::thread> threads;
    for (int number = 0; number < 3; number++)
        threads.emplace_back([] {
            for (int round = 0; !stop; round++, usleep(3000 * pause_scale))
                work(1 + round % 900);
        });
    threads.emplace_back([] {
        for (int status; !stop; usleep(50000 * pause_scale)) {
            if (fork() == 0)
                _exit(std::vector<int>(5000, 3)[4999] != 3);
            if (wait(&status) < 0 || status != 0)
                abort();
        }
    });
    puts("ready");
    fflush(stdout);
    getchar();
    stop = true;
    for (auto &thread : threads)
        thread.join();
    puts("intact");
}
