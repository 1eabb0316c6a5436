/* Stands in for the CUDA driver, built against NVIDIA's header. Device memory is only numbers;
 * pinned memory is a shared mapping, as the real driver's is. */
#include <cuda.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { HEADER = 4096 };
static volatile unsigned long long next = 1ULL << 46;

#define ALLOCATE(result) if (size >> 40) return CUDA_ERROR_OUT_OF_MEMORY; *result = next += size; return CUDA_SUCCESS
#define IGNORE(value) next += (value) == 1; return CUDA_SUCCESS

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { ALLOCATE(address); }
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) { ALLOCATE(address); }
CUresult cuMemFree(CUdeviceptr address) { IGNORE(address); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { IGNORE(address); }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { IGNORE(handle); }
CUresult cuMemUnmap(CUdeviceptr address, size_t size) { IGNORE(address); }
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) { IGNORE(size); }
CUresult cuMemHostUnregister(void *address) { IGNORE((size_t)address); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) { ALLOCATE(handle); }

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) { IGNORE(handle); }

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags)
{
    size_t *block = mmap(NULL, HEADER + size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    *block = HEADER + size;
    *address = (char *)block + HEADER;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address)
{
    size_t *block = (size_t *)((char *)address - HEADER);
    return munmap(block, *block) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
