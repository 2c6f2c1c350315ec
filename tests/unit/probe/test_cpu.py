"""CPU quotas, from cgroup trees as hosts and containers lay them out."""

import pytest

from gpuvitals.probe.cpu import Quota, quotas

V1 = {"cpu.cfs_period_us": "100000\n", "cpu.stat": "nr_periods 9\nthrottled_time 7000\n"}
V2 = {"cpu.stat": "usage_usec 90\nthrottled_usec 7\n"}


@pytest.mark.parametrize(
    ("membership", "tree", "expected"),
    [
        ("0::/pod/app\n", {"pod": {**V2, "cpu.max": "50000 100000\n"}}, [Quota(500, 7000)]),
        ("0::/pod\n", {"pod": {**V2, "cpu.max": "max 100000\n"}}, []),
        ("0::/\n", {"": {**V2, "cpu.max": "200000 100000\n"}}, [Quota(2000, 7000)]),
        (
            "5:cpuset:/a\n4:cpu,cpuacct:/docker/a:b\n0::/\n",
            {"cpu": {**V1, "cpu.cfs_quota_us": "25000\n"}},
            [Quota(250, 7000)],
        ),
        ("4:cpu:/job\n", {"cpu/job": {**V1, "cpu.cfs_quota_us": "-1\n"}}, []),
        ("", {}, []),
    ],
)
def test_the_quotas_above_a_process_are_found(tmp_path, membership, tree, expected):
    (tmp_path / "membership").write_text(membership)
    for folder, files in tree.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
    assert list(quotas(str(tmp_path / "membership"), str(tmp_path))) == expected
