#include <sys/prctl.h>

/* Installs a seccomp filter that kills the process on a system call that it does not know: those
 * from 335 to 423, among which are the ones that the kernel's own probes make. */
static int confine(void)
{
    /* Spelled out because musl comes without the kernel's headers. */
    struct { unsigned short code; unsigned char yes, no; unsigned value; } filter[] = {
        {0x20, 0, 0, 0}, {0x35, 0, 2, 335}, {0x35, 1, 0, 424}, {0x06, 0, 0, 0x80000000}, {0x06, 0, 0, 0x7fff0000}};
    struct { unsigned short length; void *filter; } program = {5, filter};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program);
}
