"""Ranks as threads, which meet in a real TCPStore or a real directory."""

import contextlib
import socket
import struct
import threading
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuvitals.probe.formats import roster
from gpuvitals.probe.rendezvous import addresses, check, client, identity
from gpuvitals.probe.rendezvous.client import RendezvousClient
from gpuvitals.probe.rendezvous.target import FileTarget, TcpTarget
from gpuvitals.probe.rendezvous.tcp_store import TcpStore
from tests.support.waiting import eventually

ENV = {"MASTER_ADDR": "node-a", "MASTER_PORT": "29500", "RANK": "0", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("url", "environ", "words"),
    [
        ("tcp://node-a", {}, "no port"),
        ("tcp://node-a:99999", {}, "no port"),
        ("tcp://:29500", {}, "no valid host"),
        ("tcp://[::1", {}, "IPv6"),
        ("node-a:29500", {}, "expected tcp://HOST:PORT, env:// or file://"),
        ("etcd://node-a:2379", {}, "expected tcp://"),
        ("file://shared/store", {}, "must be absolute"),
        ("file:///no/such/folder/store", {}, "'/no/such/folder' does not exist"),
        ("tcp://a\n:1", {}, "control character"),
        ("env://", {"MASTER_ADDR": "a", "RANK": "0"}, "needs MASTER_PORT, WORLD_SIZE,"),
        ("env://", {**ENV, "MASTER_PORT": "http"}, "MASTER_PORT is 'http'"),
        ("env://", {**ENV, "RANK": "2"}, "RANK is '2', not a number from 0 to 1"),
        (None, {"GPUVITALS_RENDEZVOUS": "nonsense"}, "'nonsense'"),
    ],
)
def test_a_mistake_is_named_before_the_job_starts(url, environ, words):
    with pytest.raises(ValueError, match=r"^rendezvous[^\n]*$") as error:
        check(url, environ, ["python", "train.py"])
    assert words in str(error.value)


def test_a_launcher_is_trusted_to_set_the_variables():
    assert check("env://", {}, ["/env/bin/torchrun", "train.py"]) is None
    assert check("env://", ENV, ["python", "train.py"]) is None


@given(st.sampled_from(["", "tcp://", "file://", "env://"]), st.text(max_size=30))
def test_any_url_passes_or_is_refused_in_one_line(scheme, rest):
    message = ""
    try:
        check(scheme + rest, {})
    except ValueError as error:
        message = str(error)
    assert "\n" not in message


@pytest.mark.parametrize(
    ("environ", "address"),
    [
        ({}, "10.0.0.7:9477"),
        ({"GPUVITALS_WEB_LISTEN_ADDRESS": ":9500"}, "10.0.0.7:9500"),
        ({"GPUVITALS_WEB_LISTEN_ADDRESS": "127.0.0.1:1,[fd00::7]:2"}, "[fd00::7]:2"),
        ({"GPUVITALS_WEB_LISTEN_ADDRESS": ":1", "GPUVITALS_ADVERTISE_ADDRESS": "b:2"}, "b:2"),
        ({"GPUVITALS_ADVERTISE_ADDRESS": "fd00::7"}, "[fd00::7]:9477"),
        ({"GPUVITALS_ADVERTISE_ADDRESS": "node-b"}, "node-b:9477"),
    ],
)
def test_the_address_is_advertised_else_listened_on_else_the_way_to_the_master(environ, address):
    assert addresses.exporter_address(environ, "10.0.0.7") == address


@pytest.mark.parametrize(
    ("environ", "job_id"),
    [
        ({"SLURM_JOB_ID": "4711", "TORCHELASTIC_RUN_ID": "x"}, "slurm-4711-abc123"),
        ({"TORCHELASTIC_RUN_ID": '../a "b"\n'}, "a-b-abc123"),
        ({"TORCHELASTIC_RUN_ID": "none"}, "train-abc123"),
    ],
)
def test_the_id_is_readable_and_safe_in_a_url(environ, job_id, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/home/a/train.py"])
    assert identity.job_id(environ, "abc123") == job_id


@pytest.mark.parametrize("node_of", [lambda rank: rank // 8, lambda rank: rank % 2048])
def test_the_roster_of_16384_ranks_fits_a_page(node_of):
    hosts = [f"10.{n * 37 % 251}.{n // 256}.{n % 256}:9477" for n in range(2048)]
    found = roster.from_entries(
        (roster.entry(r, hosts[node_of(r)], "") for r in range(16384)), 16384
    )
    assert (found.size, found.dropped) == (16384, 0)
    assert roster.decode(roster.encode(found), 16384) == found


JSON_LIKE = st.recursive(
    st.sampled_from(["1", "0", "-1", "1e400", "9" * 30, '"a:1"', '""', "null", "{}"]),
    lambda inner: st.lists(inner, max_size=4).map(lambda items: f"[{','.join(items)}]"),
)


@given(st.binary(max_size=40) | st.tuples(JSON_LIKE, JSON_LIKE, JSON_LIKE))
def test_any_roster_is_refused_or_sound(data):
    if isinstance(data, tuple):
        data = zlib.compress('[1,0,[["a:1","",[[{},{},{}]]]]]'.format(*data).encode())
    with contextlib.suppress(ValueError):
        ranks = [rank for node in roster.decode(data, 4).nodes for rank in node.ranks]
        assert set(ranks) <= {0, 1, 2, 3}


@pytest.mark.parametrize("text", [b" " * 20_000_000, b"[" * 100_000], ids=["bomb", "deep"])
def test_a_hostile_roster_is_refused(text):
    with pytest.raises(ValueError, match=r"."):
        roster.decode(zlib.compress(text), 4)


class Ranks(contextlib.ExitStack):
    def __init__(self, environ):
        super().__init__()
        self.environ, self.processes = environ, 0

    def start(self, rank, size, **environ):
        """Returns the list that the rank's results are added to."""
        self.processes += 1
        environ = {"GPUVITALS_ADVERTISE_ADDRESS": f"node-{rank // 2}", **self.environ, **environ}
        results = []
        one = RendezvousClient(rank, size, results.append, environ, process=str(self.processes))
        self.callback(one.cancel)
        one.start()
        return results

    def meet(self, size, **environ):
        return agreed([self.start(rank, size, **environ) for rank in range(size)])


def agreed(results):
    def check():
        last = results[0][-1]
        assert last.roster
        assert {result[-1] for result in results} == {last}
        found = roster.decode(last.roster, len(results))
        return found.size == len(results) and (last.job_id, last.attempt, found)

    return eventually(check, interval=0.01)


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    monkeypatch.setattr(client, "job_target", lambda: None)
    monkeypatch.setattr(client, "has_process_group", lambda: True)


@pytest.fixture(
    params=["file", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("libuv", "legacy"))]
)
def ranks(request, tmp_path):
    if request.param == "file":
        environ = {"GPUVITALS_RENDEZVOUS": f"file://{tmp_path}/store"}
    else:
        from torch.distributed import TCPStore

        libuv = request.param == "libuv"
        server = TCPStore("127.0.0.1", 0, is_master=True, use_libuv=libuv)
        environ = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.port)}
    with Ranks(environ) as ranks:
        yield ranks


def test_ranks_agree_on_one_id_and_on_every_node(ranks):
    _, attempt, found = ranks.meet(4)
    assert attempt == 0
    assert found.nodes == (("node-0:9477", "", (0, 1)), ("node-1:9477", "", (2, 3)))


def test_a_restart_keeps_the_id_though_nodes_count_restarts_differently(ranks):
    first_id, *_ = ranks.meet(2)
    ranks.close()
    again = [ranks.start(rank, 2, TORCHELASTIC_RESTART_COUNT=str(rank + 1)) for rank in range(2)]
    assert agreed(again)[:2] == (first_id, 1)
    ranks.close()
    assert ranks.meet(3, TORCHELASTIC_RESTART_COUNT="2")[:2] == (first_id, 2)


def test_a_process_that_inherits_a_rank_replaces_it_only_with_a_process_group(ranks, monkeypatch):
    job_id, *_ = ranks.meet(2)
    ranks.close()
    monkeypatch.setattr(client, "_PROVISIONAL_AFTER", 0)
    monkeypatch.setattr(client, "has_process_group", lambda: False)
    child = ranks.start(0, 2)
    first = eventually(lambda: child[0])
    assert first.job_id != job_id
    assert first.error.endswith("another process is rank 0")
    monkeypatch.setattr(client, "has_process_group", lambda: True)
    assert agreed([child, ranks.start(1, 2)])[1] == 1


def test_in_a_large_job_rank_0_reads_the_entries_for_the_others(ranks, monkeypatch):
    monkeypatch.setattr(client, "_EVERYONE_READS_UP_TO", 2)
    assert len(ranks.meet(6)[2].nodes) == 3


def test_garbage_in_the_store_is_dropped_and_counted(ranks):
    lone = RendezvousClient(0, 2, print, ranks.environ)
    with contextlib.closing(lone._open(*lone._choose_place())) as store:
        store.set("latest", b"\xff" * 50)
        entries = [b"7 a:1 ", b"0 http://a/b:1 ", b"0 a:99999 ", b"\0\xff"]
        for place, entry in enumerate(entries, 10):
            store.enrol(0, place, b"intruder", entry)
    found = ranks.meet(2)[2]
    assert (found.dropped, [node.address for node in found.nodes]) == (5, ["node-0:9477"])


def test_jobs_that_share_a_directory_get_ids_of_their_own(tmp_path):
    with Ranks({"GPUVITALS_RENDEZVOUS": f"file://{tmp_path}"}) as ranks:
        jobs = [[ranks.start(n, 2, MASTER_PORT=port) for n in range(2)] for port in "12"]
        ids = [agreed(job)[0] for job in jobs]
        ranks.close()
        ids.append(ranks.meet(2, MASTER_PORT="1")[0])  # A later job, where the first one was.
    assert len(set(ids)) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["gpuvitals"]


def test_a_rank_that_starts_before_its_process_group_moves_to_the_jobs_store(tmp_path, monkeypatch):
    with Ranks({"GPUVITALS_RENDEZVOUS": f"file://{tmp_path}"}) as ranks:
        early = ranks.start(0, 2)
        eventually(lambda: early[-1].roster)
        monkeypatch.setattr(client, "job_target", lambda: FileTarget(f"{tmp_path}/store"))
        assert agreed([early, ranks.start(1, 2)])[2].size == 2


def test_a_missing_variable_leaves_a_shared_id_and_the_reason():
    with Ranks({"MASTER_PORT": "1"}) as ranks:
        results = [ranks.start(rank, 2) for rank in range(2)]
        eventually(lambda: results[0][-1] == results[1][-1])
    assert "needs MASTER_ADDR" in results[0][-1].error


def test_a_store_that_never_answers_delays_nobody_and_is_reported(monkeypatch):
    monkeypatch.setattr(client, "_TIMEOUT", 0.05)
    monkeypatch.setattr(client, "_PROVISIONAL_AFTER", 0)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        url = f"tcp://127.0.0.1:{frozen.getsockname()[1]}"
        with Ranks({"GPUVITALS_RENDEZVOUS": url}) as ranks:
            results = ranks.start(0, 2)
            assert eventually(lambda: results[-1]).error == f"{url}: timed out"


@settings(max_examples=40)
@given(
    st.binary(max_size=30) | st.integers(0, 2**64 - 1).map(lambda n: b"\0" + struct.pack("=Q", n))
)
def test_any_reply_of_a_store_gives_a_value_or_a_plain_error(reply):
    def answer():
        connection, _ = server.accept()
        with connection, contextlib.suppress(OSError):
            connection.recv(4096)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=answer)
        thread.start()
        store = TcpStore(TcpTarget(*server.getsockname()), "job", 30)
        with contextlib.closing(store), contextlib.suppress(ValueError, OSError):
            assert len(store.get("key") or b"") <= len(reply)
        thread.join()
