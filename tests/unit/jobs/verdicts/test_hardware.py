"""A verdict names the link whose trouble fits it, and no other."""

import pytest
from msgspec.structs import replace

from gpuvitals.jobs.peers.peer import _aged
from gpuvitals.jobs.verdicts.hardware import with_hardware
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.model import MAX_EVIDENCE, Verdict
from gpuvitals.jobs.verdicts.state import LinkFault
from tests.support.rank_states import group, said, stalled, stepping

ALL = (0, 1, 2)
NODES = ("node-a", "node-b", "node-c")


def port(kind, errors=0, began=20.0, ended=0.0):
    what = f"counted {errors} errors" if errors else f"is {kind}"
    return LinkFault(kind, "mlx5_2 port 1", what, began, ended, errors, between_nodes=True)


def on_nodes(ranks, faults, nodes=NODES):
    return [
        replace(rank, node=node, links=tuple(faults.get(rank.rank, ())))
        for rank, node in zip(ranks, nodes, strict=True)
    ]


def slow_network():
    def slowed(rank):
        (pace,) = rank.pace.groups
        return replace(rank, pace=replace(rank.pace, groups=(replace(pace, usual_wait=0.002),)))

    return [slowed(stepping(rank, {ALL: 0.08})) for rank in ALL]


def stuck_together():
    return [stalled(rank, group(ALL, 10, 9, last_op="all_reduce"), idle=300.0) for rank in ALL]


@pytest.mark.parametrize(
    ("faults", "named"),
    [
        ({1: [port("errors", 400)]}, "node-b"),
        ({1: [port("slow")]}, "node-b"),
        ({0: [port("errors", 40)], 2: [port("errors", 400)]}, "node-c"),
        ({0: [port("retries", 9000)], 1: [port("errors", 400)]}, "node-b"),
        ({0: [port("errors", 9000)], 1: [port("down")]}, "node-b"),
        ({0: [port("retries", 900)], 1: [port("retries", 100)]}, "node-a"),
        ({0: [port("retries", 900)], 1: [port("retries", 800)]}, None),
        ({1: [port("errors", 2)]}, None),
        ({1: [port("errors", 400, began=200.0, ended=100.0)]}, None),
        ({1: [port("down", began=None)]}, None),
        ({1: [port("of a newer kind", 400)]}, None),
    ],
)
def test_a_slow_network_names_the_likeliest_port(faults, named):
    judgement = judge(on_nodes(slow_network(), faults), 3)
    verdict = judgement.verdict
    assert said(judgement) == ("straggler", (), "network")
    assert [node for node in NODES if f"mlx5_2 port 1 on {node}" in verdict.summary] == (
        [named] if named else []
    )
    assert sum("mlx5_2 port 1 on" in line for line in verdict.evidence) == len(faults)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (port("down", began=302.0), "network"),
        (port("down", began=305.0, ended=280.0), "network"),
        (port("errors", 3, began=295.0, ended=290.0), "network"),
        (port("down", began=3000.0), "unknown"),
        (port("down", began=30.0), "unknown"),
        (port("slow", began=302.0), "unknown"),
    ],
)
def test_a_hang_with_no_late_rank_names_a_port_that_failed_when_it_began(fault, cause):
    judgement = judge(on_nodes(stuck_together(), {2: [fault]}), 3)
    assert said(judgement) == ("hung", (), cause)
    assert ("on node-c" in judgement.verdict.summary) == (cause == "network")


def test_a_port_stays_named_while_its_nodes_last_report_grows_old():
    ranks = on_nodes(stuck_together(), {2: [port("down", began=302.0)]})
    assert said(judge([_aged(rank, 200.0) for rank in ranks], 3)) == ("hung", (), "network")


def test_a_job_on_one_node_is_not_blamed_on_a_port_but_may_be_on_an_nvlink():
    nvlink = LinkFault("errors", "NVLink 3 of GPU 1", "counted 70 crc errors", 9.0, errors=70)
    ranks = on_nodes(slow_network(), {1: [port("down"), nvlink]}, nodes=["node-a"] * 3)
    verdict = judge(ranks, 3).verdict
    assert verdict.summary.endswith(": NVLink 3 of GPU 1 on node-a counted 70 crc errors")
    assert "mlx5" not in str(verdict)


def test_a_late_ranks_narrow_link_and_distant_cpus_are_evidence_and_its_peers_are_not():
    narrow = LinkFault("slow", "the PCIe link of GPU 1", "runs on 4 of 16 lanes")
    distant = LinkFault("numa", "GPU 1", "is on NUMA node 1")
    ranks = [stepping(rank, {ALL: 0.002 if rank == 1 else 0.05}) for rank in ALL]
    plain = judge(on_nodes(ranks, {}), 3).verdict

    verdict = judge(on_nodes(ranks, {0: [narrow], 1: [narrow, distant]}), 3).verdict

    assert replace(verdict, evidence=plain.evidence) == plain
    assert [line for line in verdict.evidence if line not in plain.evidence] == [
        "the PCIe link of GPU 1 on node-b runs on 4 of 16 lanes, and was so from the start",
        "GPU 1 on node-b is on NUMA node 1",
    ]


def test_hardware_alone_makes_no_verdict():
    ranks = on_nodes([stepping(rank, {ALL: 0.002}) for rank in ALL], {1: [port("down")]})
    assert said(judge(ranks, 3)) == ("healthy", (), None)


def test_the_evidence_still_fits_a_peers_report():
    full = Verdict("straggler", cause="network", evidence=("a line",) * MAX_EVIDENCE)
    evidence = with_hardware(full, on_nodes(slow_network(), {1: [port("down")]}), 3).evidence
    assert len(evidence) == MAX_EVIDENCE
    assert "mlx5_2" in evidence[-1]
