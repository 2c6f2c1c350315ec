import pytest

ERRORS_EVERY = 30  # Samples.


def reasons(device):
    return {reason.code: reason.links for reason in device.health.reasons}


@pytest.mark.parametrize(
    ("board", "link", "counter", "kind"),
    [
        ("a100", 2, "nvlink_recovery_errors", "recovery"),
        ("a100", 11, "nvlink_crc_data_errors", "crc_data"),
        ("h100", 17, "nvlink_link_crc_errors", "crc"),
        ("gb200", 5, "nvlink_symbol_errors", "symbol"),
    ],
)
def test_the_link_whose_errors_rise_is_named(board, link, counter, kind, make_standin, stepped):
    standin = make_standin(board)
    standin.set_link_errors(0, link, **{counter: 5000})
    node = stepped(standin)
    assert reasons(node.devices[0]) == {}, "errors from before the start have no date"
    standin.set_link_errors(0, link, **{counter: 9000})
    device, scrape = node.sample(ERRORS_EVERY), node.metrics()
    assert reasons(device) == {"nvlink_errors": (link,)}
    assert f"({kind}) are rising on NVLink {link}." in device.health.reasons[0].detail
    (series,) = scrape.select("gpuvitals_nvlink_link_errors_total")
    assert (series.labels["link"], series.labels["kind"], series.value) == (str(link), kind, 9000)
    assert scrape.value("gpuvitals_nvlink_errors_total", kind=kind) == 9000
    standin.reset(0)
    assert reasons(node.sample(5)) == {}


def test_a_few_corrected_errors_are_no_fault_but_one_retraining_is(standin, stepped):
    node = stepped(standin)
    standin.set_link_errors(0, 3, nvlink_link_crc_errors=200, nvlink_link_replays=200)
    standin.set_link_errors(0, 4, nvlink_link_recoveries=1)
    assert reasons(node.sample(ERRORS_EVERY)) == {"nvlink_errors": (4,)}


def test_a_link_that_goes_down_is_named_and_one_that_sleeps_is_not(standin, stepped):
    node = stepped(standin)
    standin.set(0, nvlinks_down_mask=1 << 9, nvlinks_asleep_mask=0b11)
    device = node.sample(10)
    assert reasons(device) == {"nvlink_down": (9,)}
    assert device.health.reasons[0].detail.startswith("NVLink 9 is down, so only 17 of 18")
    states = node.metrics().select("gpuvitals_nvlink_link_up")
    assert [each.value for each in states] == [link != 9 for link in range(18)]


def test_a_link_that_is_down_from_the_start_is_named_on_a_fabric(make_standin, stepped):
    standin = make_standin(gpus=2)
    standin.set(1, nvlinks_down_mask=0b110)
    assert [reasons(each) for each in stepped(standin).devices] == [{}, {"nvlink_down": (1, 2)}]


@pytest.mark.parametrize(
    ("board", "values", "up", "listed"),
    [
        ("a100-pcie", {}, 0, 12),
        ("h100-pcie", {}, 12, 18),
        ("h100-pcie", {"nvlinks_unwired_mask": 0b111111 << 12}, 12, 12),
    ],
)
def test_links_with_no_bridge_are_no_fault(board, values, up, listed, make_standin, stepped):
    standin = make_standin(board, gpus=2)
    standin.set(0, **values)
    standin.set(1, nvlinks_down_mask=2**18 - 1)
    node = stepped(standin)
    links = node.sample(ERRORS_EVERY).nvlinks
    assert (sum(link.up for link in links), len(links)) == (up, listed)
    assert [device.health.state for device in node.devices] == ["ok", "ok"]


def test_only_the_bridged_link_that_went_down_is_blamed(make_standin, stepped):
    standin = make_standin("h100-pcie")
    node = stepped(standin)
    standin.set(0, nvlinks_down_mask=0b111111 << 12 | 1 << 4)
    assert reasons(node.sample(10)) == {"nvlink_down": (4,)}


def test_each_links_traffic_is_its_own(standin, stepped):
    node = stepped(standin)
    standin.set_link_errors(0, 6, nvlink_tx_kib=4000, nvlink_rx_kib=2000)
    rates = [link.bytes_per_second for link in node.sample(ERRORS_EVERY).nvlinks]
    assert [link for link, rate in enumerate(rates) if rate != {"tx": 0, "rx": 0}] == [6]
    assert rates[6]["tx"] == pytest.approx(2 * rates[6]["rx"], rel=0.001)
