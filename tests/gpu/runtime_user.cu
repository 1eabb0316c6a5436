/* Eight times a second, keeps one block from each of the CUDA runtime's allocators and frees a larger one. */
#include "../programs/pace.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static void keep(void)
{
    void *block;
    size_t pitch;
    cudaMalloc(&block, 8 * MIB); // @plain
    cudaMallocAsync(&block, 4 * MIB, 0); // @async
    cudaMallocPitch(&block, &pitch, 260, 6 * MIB / 512); // @pitched
    cudaMallocHost(&block, 2 * MIB); // @pinned
    block = memset(aligned_alloc(4096, MIB), 1, MIB);
    cudaHostRegister(block, MIB, 0); // @registered
}

static void borrow(void)
{
    void *block;
    cudaMalloc(&block, 64 * MIB);
    cudaFree(block);
    cudaMallocAsync(&block, 64 * MIB, 0);
    cudaFreeAsync(block, 0);
    cudaMallocHost(&block, 4 * MIB);
    cudaFreeHost(block);
}

int main(void)
{
    cudaFree(0);
    for (long step = 0; elapsed() < LIFETIME; step++) {
        keep();
        borrow();
        while (elapsed() < step / 8.0)
            usleep(1000);
    }
}
