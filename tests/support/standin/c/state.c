#include "state.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

enum { HANG_UNTIL_CLEARED = 1, HANG_FOREVER = 2 };

volatile State *state;
static char log_path[PATH_MAX];

/* The state lies beside the library, so the folder works wherever it is mounted. */
__attribute__((constructor)) static void map_state(void) {
    Dl_info self;
    char path[PATH_MAX];
    dladdr(log_path, &self);
    int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
    snprintf(path, sizeof path, "%.*s/state.bin", folder, self.dli_fname);
    snprintf(log_path, sizeof log_path, "%.*s/events.log", folder, self.dli_fname);

    int sharing = MAP_SHARED, file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) {
        sharing = MAP_PRIVATE;
        file = open(path, O_RDONLY | O_CLOEXEC);
    }
    state = mmap(NULL, sizeof(State), PROT_READ | PROT_WRITE, sharing, file, 0);
    if (state == MAP_FAILED) {
        perror(path);
        abort();
    }
    close(file);
}

void log_event(const char *event, int gpu, const char *detail) {
    int file = open(log_path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0) return;
    dprintf(file, "%d %s %d %s\n", getpid(), event, gpu, detail);
    close(file);
}

long long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

unsigned enter(int call, int gpu, const char *name) {
    volatile Fault *fault = &state->faults[gpu + 1][call];
    __atomic_fetch_add(&state->counts[gpu + 1][call], 1, __ATOMIC_RELAXED);
    if (fault->crash) {
        log_event("crash", gpu, name);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    long long hang = fault->hang;
    if (hang) {
        log_event("hang", gpu, name);
        while (hang == HANG_FOREVER) pause();
        while (fault->hang) usleep(10000);
        log_event("resume", gpu, name);
    }
    if (fault->delay_us) usleep(fault->delay_us);
    return fault->error;
}

int context_owners(int gpu, long long pids[MAX_CONTEXTS]) {
    int count = 0;
    for (int slot = 0; slot < MAX_CONTEXTS; slot++) {
        long long pid = state->contexts[slot].pid;
        if (!pid || state->contexts[slot].gpu != gpu) continue;
        if (kill(pid, 0) == 0 || errno == EPERM)
            pids[count++] = pid;
        else
            __sync_bool_compare_and_swap(&state->contexts[slot].pid, pid, 0);
    }
    return count;
}

long long process_memory(int gpu, long long pid) {
    for (volatile Context *slot = state->contexts; slot < state->contexts + MAX_CONTEXTS; slot++)
        if (slot->pid == pid && slot->gpu == gpu) return state->context_bytes + slot->allocated;
    return 0;
}

long long context_memory(int gpu) {
    long long pids[MAX_CONTEXTS], bytes = 0;
    for (int owner = context_owners(gpu, pids); owner--;) bytes += process_memory(gpu, pids[owner]);
    return bytes;
}
