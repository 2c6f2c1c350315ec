"""Each NVML call holds the driver's lock, so they are counted. Saving them must hide nothing."""

from tests.support.standin import MIB, Process

SAMPLES = 60
MOST_CALLS = 10.5  # For each GPU and sample.


def test_a_busy_gpu_is_read_with_few_calls(make_standin, stepped):
    standin = make_standin("h100-loaded", gpus=8)
    node = stepped(standin).settle()
    before = standin.call_count()
    node.sample(SAMPLES)
    assert (standin.call_count() - before) / SAMPLES / 8 < MOST_CALLS


def test_graphics_and_mps_processes_show_as_soon_as_they_take_memory(standin, stepped):
    def memory():
        return {each.pid: each.memory_bytes for each in node.sample().processes}

    node = stepped(standin)
    standin.set_processes(0, {10: Process(30 * MIB, kind="graphics"), 11: Process(MIB, kind="mps")})
    standin.set(0, memory_used=31 * MIB)
    assert memory() == {10: 30 * MIB, 11: MIB}
    standin.set_processes(0, {})
    assert memory() == {}
    standin.set_processes(0, {12: Process(None, kind="graphics")})
    assert {12: None} in [memory() for _ in range(10)], "and soon if they take none"


def test_a_list_of_any_length_is_whole(standin, stepped):
    standin.set_processes(0, dict.fromkeys(range(1, 401), Process(MIB, sm=1)))
    processes = stepped(standin).devices[0].processes
    assert [(each.pid, each.sm_utilization_pct) for each in processes] == [
        (pid, 1) for pid in range(1, 401)
    ]


def test_a_slowdown_shows_with_its_clock_in_the_next_sample(standin, stepped):
    node = stepped(standin).settle()
    for events, mhz in ((0x40, 600), (0, 1980)):
        standin.set(0, clock_events=events, sm_clock_mhz=mhz)
        assert node.sample().readings["sm_clock_hertz"] == mhz * 1e6


def test_an_xid_has_its_effects_read_at_once_unless_it_is_an_applications(standin, stepped):
    node = stepped(standin)
    standin.set(0, ecc_uncorrected=1)
    standin.emit_xid(0, 13)
    assert node.sample().readings["ecc_uncorrected_errors"] == 0
    standin.emit_xid(0, 94)
    assert node.sample().readings["ecc_uncorrected_errors"] == 1


def test_an_exporter_that_holds_contexts_sees_an_exclusive_mode_at_once(standin, stepped):
    node = stepped(standin, cuda_memory="hold")
    standin.set(0, compute_mode=3)
    assert node.sample().readings["compute_mode"] == 3
