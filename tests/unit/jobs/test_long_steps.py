"""Long steps and pauses are no hang, also for an exporter that starts in the middle of one."""

from gpuvitals.probe.formats.layout import WORK_SLOTS, Header
from gpuvitals.probe.page import process_identity

STEP_SECONDS = 330


def states_during(bench, writer, seconds):
    states = set()
    for _ in range(seconds // 15):
        writer.page.heartbeat(bench.clock.ns + 15 * 10**9)
        states.add(bench.sample(after=15).jobs[0].view.verdict.state)
    return states


def test_steps_of_five_and_a_half_minutes_are_never_a_hang_and_a_real_one_still_is(bench):
    # A closed exporter takes this process's lock along, so the page must name the real process.
    writer = bench.rank(start_ticks=process_identity()["start_ticks"])
    bench.clock.advance(STEP_SECONDS)
    writer.page.words[Header.PROGRESS_AT] = bench.clock.ns  # So long the first step took.
    for number in range(14):
        if number in (2, 5, 13):
            bench.restart()
        assert "hung" not in states_during(bench, writer, STEP_SECONDS), number
        writer.step(ms=STEP_SECONDS * 1000)
    assert "hung" in states_during(bench, writer, 11 * STEP_SECONDS)


def test_a_new_exporter_knows_the_pauses_that_the_job_has_come_out_of(bench):
    writer = bench.rank().step(times=50)
    writer.page.set_signal("longest_pause", 200 * 10**9)
    assert "hung" not in states_during(bench, writer, 390)
    assert "hung" in states_during(bench, writer, 30)


def test_a_pause_that_was_full_of_work_does_not_delay_the_verdict_on_a_later_hang(bench):
    writer = bench.rank().step(times=50)
    for _ in range(60):
        writer.page.set_signal(WORK_SLOTS["forward"], bench.clock.ns + 14 * 10**9)
        assert "hung" not in states_during(bench, writer, 15)
    writer.step()
    assert "hung" in states_during(bench, writer, 45)
