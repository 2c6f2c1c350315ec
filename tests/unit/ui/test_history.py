from gpuvitals.devices.model import AVAILABLE, Device, Driver
from gpuvitals.http.server.history import MAX_POINTS, History
from gpuvitals.sampling.snapshot import Snapshot


def history_of(*samples):
    """Each sample is a time and the watts of each GPU by UUID."""
    history = History()
    for time, watts in samples:
        devices = tuple(
            Device(index, uuid, readings={} if value is None else {"power_watts": value})
            for index, (uuid, value) in enumerate(watts.items())
        )
        history.record(Snapshot(time, False, Driver(AVAILABLE), devices))
    return history


def test_readings_follow_the_uuid_and_a_missing_one_is_null():
    history = history_of((1, {"a": 10, "b": 20}), (2, {"b": 21}), (3, {"b": None, "a": 0, "": 5}))
    answer = history.recent(now=3)
    assert answer.times_ms == [1000, 2000, 3000]
    watts = {uuid: gpu["power_watts"] for uuid, gpu in answer.devices.items()}
    assert watts == {"a": [10, None, 0], "b": [20, 21, None]}


def test_fast_sampling_is_thinned_so_that_minutes_still_fit():
    times = history_of(*((tenth / 10, {"a": 1}) for tenth in range(6000))).recent(600).times_ms
    assert len(times) == MAX_POINTS
    assert times[-1] - times[0] > 240_000


def test_slow_sampling_keeps_only_five_minutes():
    history = history_of(*((60 * minute, {"a": 1}) for minute in range(11)))
    assert history.recent(now=600).times_ms[0] == 300_000


def test_a_clock_that_is_set_back_starts_afresh():
    assert history_of((100, {"a": 1}), (50, {"a": 2})).recent(now=50).times_ms == [50_000]
