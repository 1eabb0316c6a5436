/* Leaks 4 MiB a second after writing a jump over the start of functions that leakwatch probes, as
 * CUDA-aware UCX does: patched LIBRARY FUNCTION... It calls them all along, and when its input closes
 * it checks that its jumps are whole. `-` as the function patches nothing. */
#define _GNU_SOURCE
#include "pace.h"
#include <dlfcn.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static long hooked;

static void *hook(size_t size)
{
    hooked++;
    return size < 1 << 20 ? calloc(1, size) : NULL;
}

static void patch(unsigned char *function)
{
    void *page = (void *)((long)function & -(long)getpagesize()), *target = hook;
    long bytes = function + 16 - (unsigned char *)page;
    if (mprotect(page, bytes, PROT_READ | PROT_WRITE | PROT_EXEC))
        exit(99);
#ifdef __aarch64__
    /* ldr x16, target; br x16 */
    memcpy(function, (unsigned[]){0x58000050, 0xd61f0200}, 8);
    memcpy(function + 8, &target, 8);
    __builtin___clear_cache(function, function + 16);
#else
    unsigned char *near = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* movabs target, %rax; jmp *%rax */
    memcpy(near, "\x48\xb8........\xff\xe0", 12);
    memcpy(near + 2, &target, 8);
    int distance = near - (function + 5);
    function[0] = 0xe9;
    memcpy(function + 1, &distance, 4);
#endif
    mprotect(page, bytes, PROT_READ | PROT_EXEC);
}

int main(int, char **arguments)
{
    void *(*function)(size_t) = dlsym(dlopen(arguments[1], RTLD_NOW), arguments[2]);
    unsigned char jump[5];
    if (function) {
        patch((void *)function);
        memcpy(jump, function, sizeof jump);
    }
    for (elapsed(); !poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 8);) {
        void *volatile kept = memset(malloc(32768), 1, 32768); // @leak
        long before = hooked;
        if (function && (function(1 << 20) || hooked != before + 1))
            return 3;
    }
    return function && memcmp(jump, function, sizeof jump) ? 4 : 0;
}
