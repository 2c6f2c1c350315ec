import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.collectors.dcgm import environment
from gpuvitals.util.errors import UsageError


def test_its_variables_stand_for_our_flags():
    assert environment.flag_defaults(
        {
            "DCGM_EXPORTER_LISTEN": ":9400",
            "DCGM_EXPORTER_COLLECTORS": "/mine.csv",
            "DCGM_EXPORTER_INTERVAL": "30000",
            "DCGM_EXPORTER_WEB_CONFIG_FILE": "",
            "DCGM_EXPORTER_DEBUG": "True",
            "DCGM_POD_RESOURCES_KUBELET_SOCKET": "/k.sock",
            "DCGM_HPC_JOB_MAPPING_DIR": "/jobs",
        }
    ) == {
        "web.listen-address": ":9400",
        "dcgm.counters": "/mine.csv",
        "sample.interval": "30000ms",
        "log.level": "debug",
        "path.pod-resources": "/k.sock",
        "dcgm.hpc-job-mapping-dir": "/jobs",
    }


def test_a_stock_counters_file_that_is_not_there_means_the_defaults(monkeypatch):
    monkeypatch.setattr("os.path.exists", lambda path: False)
    stock = {"DCGM_EXPORTER_COLLECTORS": "/etc/dcgm-exporter/dcp-metrics-included.csv"}
    assert environment.flag_defaults(stock) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DCGM_EXPORTER_INTERVAL", "30s"),
        ("DCGM_EXPORTER_INTERVAL", "0"),
        ("DCGM_EXPORTER_KUBERNETES", "maybe"),
        ("DCGM_EXPORTER_DEVICES_STR", "g:a"),
    ],
)
def test_a_bad_value_is_named_with_its_variable(name, value):
    read = environment.flag_defaults if "INTERVAL" in name else environment.options
    with pytest.raises(UsageError, match=f"{name} must be .*, not '{value}'"):
        read({name: value})


def test_a_setting_that_would_be_lost_is_warned_of():
    environ = {"DCGM_EXPORTER_CONFIG_FILE": "/c.yaml", "DCGM_EXPORTER_CONFIGMAP_DATA": "none"}
    assert environment.not_honoured(environ) == [
        "DCGM_EXPORTER_CONFIG_FILE is ignored: its YAML file is not read"
    ]


@given(st.text("fgi:+,-019", max_size=10))
def test_any_device_list_selects_something_or_is_refused(text):
    try:
        selection = environment.options({"DCGM_EXPORTER_DEVICES_STR": text}).selection
    except UsageError:
        return
    assert selection.flexible or selection.instances or any(selection.boards)
