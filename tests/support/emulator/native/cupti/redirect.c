// An LD_AUDIT library that has the loader open the emulated CUPTI wherever NVIDIA's is asked for.
// Preloading is not enough: torch opens CUPTI by its path, and the probe calls that very copy.
#define _GNU_SOURCE
#include <link.h>
#include <stdlib.h>
#include <string.h>

unsigned la_version(unsigned version) { return version; }

char* la_objsearch(const char* name, uintptr_t* cookie, unsigned flag) {
    char* emulated = getenv("EMULATOR_CUPTI");
    return emulated && strstr(name, "libcupti.so") ? emulated : (char*)name;
}
