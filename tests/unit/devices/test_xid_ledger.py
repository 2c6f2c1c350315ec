from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.devices.health import xid_ledger
from gpuvitals.devices.health.xid_ledger import XidLedger
from gpuvitals.host.kernel_log import XidReport


def report(source, since, until, code=31, gpu="a"):
    return XidReport(source, gpu, code, since, until, seen_at=until)


def count(*samples):
    ledger = XidLedger()
    for reports in samples:
        ledger.add(reports)
    return sum(xid.count for xid in ledger.by_gpu["a"])


def test_the_second_source_may_be_a_sample_late():
    assert count([report("nvml 1", 9, 10)], [report("kernel_log", 5, 16)]) == 1


def test_reports_from_different_times_are_different_xids():
    assert count([report("nvml 1", 9, 10)], [report("kernel_log", 60, 71)]) == 2
    assert count([report("nvml 1", 9, 10)], [report("nvml 2", 10.5, 11)]) == 2


def test_a_source_never_repeats_itself():
    assert count([report("nvml 1", 9, 10)], [report("nvml 1", 9.9, 11)]) == 2


@given(st.lists(st.tuples(st.integers(0, 4), st.sets(st.sampled_from("abc"))), min_size=1))
def test_the_count_is_that_of_a_source_that_missed_nothing(seconds):
    samples = [
        [report(source, second, second + 0.9) for source in [*others, "all"] for _ in range(xids)]
        for second, (xids, others) in enumerate([*seconds, (1, ())])
    ]
    assert count(*samples) == 1 + sum(xids for xids, _ in seconds)


def test_a_flood_of_codes_and_addresses_is_counted_within_the_limits():
    ledger = XidLedger()
    ledger.add([report("log", 0, 1, code, str(gpu)) for gpu in range(80) for code in range(80)])
    assert len(ledger.by_gpu) == xid_ledger.MAX_GPUS + 1
    assert max(map(len, ledger.by_gpu.values())) == xid_ledger.MAX_CODES_PER_GPU + 1
    assert sum(xid.count for xids in ledger.by_gpu.values() for xid in xids) == 80 * 80
