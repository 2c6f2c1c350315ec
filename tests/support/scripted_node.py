from tests.support.standin import StandIn

GIB = 2**30
# Linux hands out only pids below this one, so it belongs to no real process.
UNUSED_PID = 2**22


def scripted_node(folder):
    """Eight H100s on which every value tells its GPU. GPU 0 is idle."""
    standin = StandIn(folder, gpus=8)
    for gpu in range(8):
        standin.set(
            gpu,
            utilization=10 * gpu,
            memory_utilization=5 * gpu,
            memory_used=8 * gpu * GIB,
            temperature=40 + gpu,
            power_mw=100_500 + 50_000 * gpu,
            energy_mj=1_000_000 * (gpu + 1),
            sm_clock_mhz=1000 + 100 * gpu,
        )
        standin.set_processes(gpu, {UNUSED_PID: 7 * gpu * GIB} if gpu else {})
    return standin
