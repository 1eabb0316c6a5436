/* Leaks 4 MiB a second, and overwrites the header of each block that it gets. */
#include "pace.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(void)
{
    for (int step = 0; elapsed() < LIFETIME; step++) {
        char *volatile block = malloc(16384);
        memset(block - 16, 0xa5, 16384);
        while (elapsed() < step / 256.0)
            usleep(1000);
    }
}
