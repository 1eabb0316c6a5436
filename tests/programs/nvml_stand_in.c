/* Stands in for NVIDIA's library, built against their header. Two GPUs: the first is used by the
 * process in STAND_IN_PID, and every query of the second's memory fails. */
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>

nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length)
{
    snprintf(version, length, "580.65.06");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = 2;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    *device = (nvmlDevice_t)(index + 1L);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
    snprintf(uuid, length, "GPU-%ld", (long)device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    memory->total = 80ULL << 30;
    memory->used = 3ULL << 30;
    return (long)device == 1 ? NVML_SUCCESS : NVML_ERROR_GPU_IS_LOST;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *found)
{
    unsigned room = *count;
    *count = 1;
    if (!room)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    unsigned long long used = (long)device == 1 ? 2ULL << 30 : (unsigned long long)NVML_VALUE_NOT_AVAILABLE;
    *found = (nvmlProcessInfo_t){.pid = atoi(getenv("STAND_IN_PID")), .usedGpuMemory = used};
    return NVML_SUCCESS;
}
