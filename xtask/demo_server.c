/* A server with two leaks beside a lot of memory that it does free. Ends when its input closes. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

static void *volatile last;

__attribute__((noinline)) static void decode_request(int number)
{
    size_t size = 1000 + number % 64 * 500;
    char *scratch = malloc(size);
    last = memset(scratch, number, size);
    free(scratch);
}

__attribute__((noinline)) static void cache_response(int number)
{
    char *response = malloc(24000); /* never evicted */
    last = memset(response, number, 24000);
}

__attribute__((noinline)) static void log_request(int number)
{
    char *entry = malloc(600); /* never flushed */
    last = memset(entry, number, 600);
}

int main(void)
{
    struct pollfd input = {.fd = 0, .events = POLLIN};
    for (int number = 0; number < 600000 && poll(&input, 1, number % 10 ? 0 : 8) == 0; number++) {
        decode_request(number);
        log_request(number);
        if (number % 10 == 0)
            cache_response(number);
    }
    return 0;
}
