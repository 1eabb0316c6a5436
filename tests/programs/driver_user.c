/* Eight times a second, keeps one block from each of the CUDA driver's allocators and frees a larger one. */
#include "pace.h"
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MIB = 1 << 20 };
static const CUmemAllocationProp ON_DEVICE = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE},
                                 ON_HOST = {.location.type = CU_MEM_LOCATION_TYPE_HOST},
                                 ON_NODE = {.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA};

static void keep(CUdeviceptr range)
{
    CUdeviceptr address;
    CUmemGenericAllocationHandle handle;
    void *host;
    cuMemAlloc(&address, 8 * MIB); // @plain
    cuMemAllocAsync(&address, 4 * MIB, 0); // @async
    size_t pitch;
    cuMemAllocPitch(&address, &pitch, 260, 6 * MIB / 512, 4); // @pitched
    cuMemCreate(&handle, 2 * MIB, &ON_DEVICE, 0); // @created
    cuMemMap(range, 2 * MIB, 0, handle, 0);
    cuMemRelease(handle);
    cuMemCreate(&handle, MIB / 2, &ON_HOST, 0); // @on_host
    cuMemCreate(&handle, MIB / 2, &ON_NODE, 0); // @on_node
    cuMemMap(range + 2 * MIB, MIB / 2, 0, handle, 0);
    cuMemRelease(handle);
    cuMemHostAlloc(&host, MIB / 2, 0); // @pinned
    host = memset(malloc(MIB / 4), 1, MIB / 4);
    cuMemHostRegister(host, MIB / 4, 0); // @registered
}

static void borrow(CUdeviceptr range)
{
    CUdeviceptr address = 12345;
    CUmemGenericAllocationHandle handle;
    void *host;
    cuMemAlloc(&address, 1ULL << 41);
    cuMemAlloc(&address, 64 * MIB);
    cuMemFree(address);
    cuMemAllocAsync(&address, 64 * MIB, 0);
    cuMemFreeAsync(address, 0);
    cuMemCreate(&handle, 64 * MIB, &ON_DEVICE, 0);
    cuMemMap(range, 64 * MIB, 0, handle, 0);
    cuMemUnmap(range, 64 * MIB);
    cuMemRelease(handle);
    cuMemCreate(&handle, MIB, &ON_NODE, 0); // @borrowed
    cuMemMap(range, MIB, 0, handle, 0);
    cuMemRelease(handle);
    cuMemUnmap(range, MIB);
    cuMemHostAlloc(&host, MIB, 0);
    cuMemFreeHost(host);
}

int main(void)
{
    for (long step = 0; elapsed() < LIFETIME; step++) {
        keep((1ULL << 44) + step * 4 * MIB);
        borrow(1ULL << 43);
        while (elapsed() < step / 8.0)
            usleep(1000);
    }
}
