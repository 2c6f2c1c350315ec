import asyncio
import base64
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.http.server import passwords
from gpuvitals.http.server.messages import Request
from gpuvitals.http.server.security import WebSecurity
from tests.support.certificates import password_hash, write_yaml

USERS = {"basic_auth_users": {"alice": password_hash("pässword"), "bob": password_hash("b" * 72)}}


def request(login=None, path="/metrics", peer="127.0.0.1"):
    encoded = base64.b64encode((login or "").encode()).decode()
    headers = {"authorization": f"Basic {encoded}"} if login else {}
    return Request("GET", path, headers=headers, peer=peer)


async def status_of(security, request):
    refusal = await security.refusal(request)
    return refusal.status if refusal else 200


def status(security, *args, **kwargs):
    return asyncio.run(status_of(security, request(*args, **kwargs)))


@pytest.fixture
def file(tmp_path):
    return write_yaml(tmp_path / "web.yml", USERS)


@pytest.fixture
def checks(monkeypatch):
    """The threads on which bcrypt ran, one entry a check."""
    threads, check = [], passwords.bcrypt.checkpw

    def spy(*args):
        threads.append(threading.current_thread())
        return check(*args)

    monkeypatch.setattr(passwords.bcrypt, "checkpw", spy)
    return threads


@pytest.mark.parametrize(
    ("login", "expected"),
    [
        ("alice:pässword", 200),
        ("bob:" + "b" * 100, 200),  # htpasswd and Go hash the first 72 bytes as well.
        (None, 401),
        ("alice", 401),
        ("alice:wrong", 401),
        ("alice:pässword\0pässword", 401),
        ("bob:pässword", 401),
        ("mallory:pässword", 401),
    ],
)
def test_only_a_listed_user_with_their_own_password_passes(file, login, expected):
    assert status(WebSecurity(file), login) == expected


def test_only_the_two_probe_paths_need_no_password(file):
    security = WebSecurity(file)
    paths = ["/health", "/ready", "/", "/ws", "/health/", "/health/../json", "/static/app.js"]
    assert [path for path in paths if status(security, path=path) == 200] == paths[:2]


def test_a_password_is_hashed_once_and_off_the_event_loop(file, checks):
    security = WebSecurity(file)

    async def page_load():
        logins = [status_of(security, request("alice:pässword")) for _ in range(30)]
        return await asyncio.gather(*logins)

    assert asyncio.run(page_load()) == asyncio.run(page_load()) == [200] * 30
    assert len(checks) == 1
    assert checks[0] is not threading.current_thread()


def test_guesses_neither_queue_without_end_nor_lock_out_others(file, checks, monkeypatch):
    monkeypatch.setattr(passwords, "MAX_REMEMBERED", 2)
    monkeypatch.setattr(passwords, "MAX_WAITING", 8)
    security = WebSecurity(file)
    assert status(security, "alice:pässword") == 200

    async def flood():
        guesses = [request(f"alice:{n}", peer="127.0.0.2") for n in range(50)]
        requests = [*guesses, request("bob:" + "b" * 72)]
        return await asyncio.gather(*(status_of(security, each) for each in requests))

    *refused, bob = asyncio.run(flood())
    assert (bob, refused.count(401), refused.count(429)) == (200, 7, 43)
    checks.clear()
    assert status(security, "alice:pässword") == 200
    assert not checks


def test_the_right_password_gets_in_from_an_address_that_sends_wrong_ones(file):
    security = WebSecurity(file)

    async def rotation():
        logins = [*(f"alice:old-{n}" for n in range(20)), "alice:pässword"]
        return await asyncio.gather(*(status_of(security, request(each)) for each in logins))

    assert asyncio.run(rotation()) == [401] * 20 + [200]


def test_a_repeated_password_and_another_address_go_before_a_queue_of_guesses(file):
    security, answered = WebSecurity(file), []

    async def ask(login, peer="127.0.0.1"):
        answered.append(await status_of(security, request(login, peer=peer)))

    async def rotation():
        guesses = [ask(f"alice:{n}") for n in range(20)]
        others = ask("alice:pässword"), ask("alice:pässword"), ask("bob:" + "b" * 72, "127.0.0.2")
        await asyncio.gather(*guesses, *others)

    asyncio.run(rotation())
    assert answered[:5].count(200) == 3


def test_a_changed_password_applies_to_the_next_request(file):
    security = WebSecurity(file)
    assert status(security, "alice:pässword") == 200
    write_yaml(file, {"basic_auth_users": {"alice": password_hash("new")}})
    assert status(security, "alice:pässword") == 401
    assert status(security, "alice:new") == 200


@pytest.mark.parametrize("text", [None, "", "basic_auth_users: [", "rate_limit: {interval: 0}"])
def test_a_file_that_goes_wrong_while_running_never_opens_the_server(file, text, caplog):
    security = WebSecurity(file)
    file.unlink()
    if text is not None:
        file.write_text(text)
    assert status(security) == 401
    assert status(security, "alice:pässword") == 200
    assert caplog.text.count("keeping the previous web settings") == 1


def test_the_rate_limit_counts_only_those_who_may_pass_and_spares_the_probes(file):
    write_yaml(file, USERS | {"rate_limit": {"interval": "1h", "burst": 2}})
    security = WebSecurity(file)
    assert [status(security) for _ in range(3)] == [401] * 3
    assert [status(security, "alice:pässword") for _ in range(3)] == [200, 200, 429]
    assert status(security, path="/health") == 200


@given(st.text() | st.binary().map(lambda raw: f"Basic {base64.b64encode(raw).decode()}"))
def test_no_authorization_header_breaks_the_check(header):
    users = {"alice": USERS["basic_auth_users"]["alice"].encode()}
    assert not asyncio.run(passwords.PasswordChecker().accepts(header, users, "127.0.0.1"))
