// Holds 16 MiB of small blocks with as much free between them, 40 MiB of mapped ones, and 4 MiB of a thread's stack.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MIB = 1 << 20, SMALL = 4096 };
void *volatile blocks[SMALL + 10];

static void *deep(void *unused) {
    volatile char frame[4 * MIB];
    for (size_t at = 0; at < sizeof frame; at += 512) frame[at] = 1;
    puts("ready");
    fflush(stdout);
    pause();
    return unused;
}

int main(void) {
    for (int n = 0; n < SMALL + 10; n++) {
        size_t size = n < SMALL ? 8200 : 4 * MIB;
        blocks[n] = memset(malloc(size), 1, size);
    }
    for (int n = 0; n < SMALL; n += 2) free(blocks[n]);
    pthread_t thread;
    pthread_create(&thread, NULL, deep, NULL);
    pause();
}
