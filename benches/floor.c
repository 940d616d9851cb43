/* The speed limit: touch every byte of the given files once, on all cores, and do nothing else.
 *
 *     cc -O3 -march=native -fopenmp floor.c -o floor && ./floor map|read FILE...
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WINDOW = 16 << 20, BUFFER = 128 << 10 };

static _Noreturn void fail(const char *what) {
    perror(what);
    exit(2);
}

static uint64_t fold(const uint64_t *words, size_t bytes) {
    uint64_t sum = 0;
    for (size_t i = 0; i < bytes / 8; i++) sum ^= words[i];
    return sum;
}

static uint64_t by_map(int file, off_t start, size_t bytes) {
    void *window = mmap(NULL, bytes, PROT_READ, MAP_SHARED | MAP_POPULATE, file, start);
    if (window == MAP_FAILED) fail("mmap");
    uint64_t sum = fold(window, bytes);
    munmap(window, bytes);
    return sum;
}

static uint64_t by_read(int file, off_t start, size_t bytes) {
    uint64_t buffer[BUFFER / 8], sum = 0;
    for (size_t done = 0; done < bytes; done += BUFFER) {
        ssize_t got = pread(file, buffer, BUFFER, start + done);
        if (got < 0) fail("pread");
        sum ^= fold(buffer, got);
    }
    return sum;
}

int main(int argc, char **argv) {
    uint64_t sum = 0;
    for (int i = 2; i < argc; i++) {
        int file = open(argv[i], O_RDONLY);
        if (file < 0) fail(argv[i]);
        off_t size = lseek(file, 0, SEEK_END);
#pragma omp parallel for schedule(dynamic) reduction(^ : sum)
        for (off_t start = 0; start < size; start += WINDOW) {
            size_t bytes = size - start < WINDOW ? size - start : WINDOW;
            sum ^= (strcmp(argv[1], "map") ? by_read : by_map)(file, start, bytes);
        }
    }
    /* Printing the sum keeps the compiler from dropping the work. */
    printf("%016" PRIx64 "\n", sum);
}
