/* Stands in for the CUDA driver, built against NVIDIA's header. Device memory is only numbers;
 * pinned memory is a shared mapping, as the real driver's is. */
#include <cuda.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { HEADER = 4096, ROW_ALIGNMENT = 512 };
static volatile unsigned long long next = 1ULL << 46;

#define ALLOCATE(result) if (size >> 40) return CUDA_ERROR_OUT_OF_MEMORY; *result = next += size; return CUDA_SUCCESS
#define IGNORE(value) next += (value) == 1; return CUDA_SUCCESS

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { ALLOCATE(address); }
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) { ALLOCATE(address); }
CUresult cuMemFree(CUdeviceptr address) { IGNORE(address); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { IGNORE(address); }
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) { IGNORE(size); }
CUresult cuMemHostUnregister(void *address) { IGNORE((size_t)address); }

CUresult cuMemAllocPitch(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element_bytes)
{
    *pitch = (width + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT;
    size_t size = *pitch * height;
    ALLOCATE(address);
}

/* The header of pinned memory, and what a handle points to. */
struct block {
    size_t bytes, references;
};

static struct block *pin(size_t size)
{
    struct block *block =
        mmap(NULL, HEADER + size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    *block = (struct block){HEADER + size, 1};
    return block;
}

static CUresult drop(struct block *block)
{
    if (--block->references == 0 && block->bytes)
        munmap(block, block->bytes);
    else if (block->references == 0)
        free(block);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags)
{
    *address = (char *)pin(size) + HEADER;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) { return drop((struct block *)((char *)address - HEADER)); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags)
{
    struct block *block = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? calloc(1, sizeof *block) : pin(size);
    block->references = 1;
    *handle = (size_t)block;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return drop((struct block *)handle); }

/* Only the latest mapping can be undone. */
static struct block *mapped;

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    mapped = (struct block *)handle;
    mapped->references++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) { return drop(mapped); }
