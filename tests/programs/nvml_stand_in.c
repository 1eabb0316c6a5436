/* Stands in for NVIDIA's library, built against their header. -DNEWEST=1 or 2 leaves out later calls.
 * -DV3_BYTES=32 or 16, and -DV2_BYTES, set the size of a process's entry, which some 535 drivers got wrong.
 * Each nvmlInit and nvmlShutdown adds a line to the file in STAND_IN_LOG.
 * Each call reads the file in STAND_IN_STATE, whose lines are `WORD DEVICE A B C`, with sizes in MiB:
 *   gpu DEVICE TOTAL     device 10 * (G + 1) + S is MIG instance S of GPU G
 *   compute, graphics or mps DEVICE PID USED RATE     USED is -1 if unavailable
 *   lost DEVICE, hang, unloaded */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifndef V2_BYTES
#define V2_BYTES sizeof(nvmlProcessInfo_v2_t)
#endif
#ifndef V3_BYTES
#define V3_BYTES sizeof(nvmlProcessInfo_t)
#endif

enum { ANY = -1, MAX = 16 };
typedef struct { long first; unsigned long long bytes; } Row;

static int rows(const char *wanted, long wanted_device, Row *found)
{
    FILE *file = fopen(getenv("STAND_IN_STATE"), "r");
    struct stat written;
    struct timespec now;
    fstat(fileno(file), &written);
    clock_gettime(CLOCK_REALTIME, &now);
    double age = now.tv_sec - written.st_mtim.tv_sec + (now.tv_nsec - written.st_mtim.tv_nsec) / 1e9;
    int count = 0;
    for (char line[99], word[99]; fgets(line, sizeof line, file);) {
        long device = 0, first = 0, used = 0, rate = 0;
        if (sscanf(line, "%s %ld %ld %ld %ld", word, &device, &first, &used, &rate) < 1 || strcmp(word, wanted))
            continue;
        if (wanted_device != ANY && device != wanted_device)
            continue;
        if (found)
            found[count] = (Row){first, used < 0 ? -1ULL : (unsigned long long)(used + rate * age) << 20};
        count++;
    }
    fclose(file);
    return count;
}

#define NUMBER(device) ((long)(device) - 1)
#define CHECK(number) \
    while (rows("hang", ANY, NULL)) usleep(100000); \
    if (rows("unloaded", ANY, NULL)) return NVML_ERROR_DRIVER_NOT_LOADED; \
    if (rows("lost", number, NULL)) return NVML_ERROR_GPU_IS_LOST

static nvmlReturn_t record(const char *line)
{
    FILE *file = fopen(getenv("STAND_IN_LOG"), "a");
    fputs(line, file);
    fclose(file);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { CHECK(99); return record("open\n"); }
nvmlReturn_t nvmlShutdown(void) { return record("close\n"); }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    CHECK(99);
    for (*count = 0; rows("gpu", *count, NULL);)
        ++*count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    CHECK(index);
    *device = (nvmlDevice_t)(index + 1L);
    return rows("gpu", index, NULL) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t parent, unsigned slot, nvmlDevice_t *device)
{
    return nvmlDeviceGetHandleByIndex_v2(10 * (long)parent + slot, device);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) { *count = 7; return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending)
{
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return rows("gpu", 10 * (long)device, NULL) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
    snprintf(uuid, length, "%s-%ld", NUMBER(device) < 10 ? "GPU" : "MIG", NUMBER(device));
    return NVML_SUCCESS;
}

#define MEMORY(name, type) nvmlReturn_t name(nvmlDevice_t device, type *memory) { \
    Row found[MAX]; \
    CHECK(NUMBER(device)); \
    rows("gpu", NUMBER(device), found); \
    *memory = (type){.total = (unsigned long long)found->first << 20}; \
    for (int left = rows("compute", NUMBER(device), found); left--;) \
        memory->used += found[left].bytes == -1ULL ? 0 : found[left].bytes; \
    memory->free = memory->total - memory->used; \
    return NVML_SUCCESS; }

#define LISTING(name, word, type, size) nvmlReturn_t name(nvmlDevice_t device, unsigned *count, type *entries) { \
    Row found[MAX]; \
    unsigned room = *count; \
    CHECK(NUMBER(device)); \
    if ((*count = rows(word, NUMBER(device), found)) > room) \
        return NVML_ERROR_INSUFFICIENT_SIZE; \
    for (unsigned index = 0; index < *count; index++) { \
        union { type entry; char padded[32]; } written = {.padded = {0}}; \
        written.entry.pid = found[index].first; \
        written.entry.usedGpuMemory = found[index].bytes; \
        memcpy((char *)entries + index * (size), &written, size); \
    } \
    return NVML_SUCCESS; }

#define LISTINGS(suffix, type, size) \
    LISTING(nvmlDeviceGetComputeRunningProcesses##suffix, "compute", type, size) \
    LISTING(nvmlDeviceGetGraphicsRunningProcesses##suffix, "graphics", type, size) \
    LISTING(nvmlDeviceGetMPSComputeRunningProcesses##suffix, "mps", type, size)

MEMORY(nvmlDeviceGetMemoryInfo, nvmlMemory_t)
LISTINGS(, nvmlProcessInfo_v1_t, sizeof(nvmlProcessInfo_v1_t))
#if NEWEST >= 2
LISTINGS(_v2, nvmlProcessInfo_v2_t, V2_BYTES)
#endif
#if NEWEST >= 3
MEMORY(nvmlDeviceGetMemoryInfo_v2, nvmlMemory_v2_t)
LISTINGS(_v3, nvmlProcessInfo_t, V3_BYTES)
#endif
