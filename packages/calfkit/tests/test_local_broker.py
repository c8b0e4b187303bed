import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import asdict, replace

import psutil
import pytest

from calfkit_cli.dev.broker import start_broker
from calfkit_cli.output.problems import Problem
from calfkit_cli.processes import ProcessIdentity
from harness import eventually


@pytest.fixture
def fake_broker(tmp_path, monkeypatch):
    def install(body):
        script = tmp_path / "fake tansu"
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
        monkeypatch.setenv("CALF_TANSU_BIN", str(script))

    return install


def broker_of_a_killed_owner(**options):
    script = f"""
import dataclasses, json, os, calfkit_cli.dev.broker
broker = calfkit_cli.dev.broker.start_broker(**{options})
print(json.dumps(dataclasses.asdict(broker.process)), flush=True)
os.kill(os.getpid(), 9)
"""
    owner = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE)
    return ProcessIdentity(**json.loads(owner.stdout))


def test_broker_listens_on_loopback_alone_until_it_is_stopped():
    with start_broker() as broker:
        sockets = psutil.Process(broker.process.pid).net_connections()
        assert [tuple(s.laddr) for s in sockets] == [("127.0.0.1", broker.port)]
    assert not broker.process.is_running()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", broker.port))


def test_port_can_be_used_again_straight_after_a_stop():
    first = start_broker()
    with socket.create_connection(("127.0.0.1", first.port)):
        first.stop()
    with start_broker(first.port) as second:
        assert second.address == first.address


def test_port_in_use_is_refused():
    with start_broker() as first, pytest.raises(Problem, match=f"{first.port}.*in use"):
        start_broker(first.port)


def test_number_that_is_no_port_is_refused():
    with pytest.raises(Problem, match="70000"):
        start_broker(70_000)


def test_settings_of_the_application_do_not_reach_the_broker(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("SCHEMA_REGISTRY=not a url\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCHEMA_REGISTRY", "not a url")
    with start_broker() as broker:
        assert broker.process.is_running()


def test_failed_start_shows_what_this_attempt_printed(fake_broker, tmp_path):
    log = tmp_path / "broker.log"
    log.write_text("an older run\n")
    fake_broker("echo disk is full >&2; exit 3")
    with pytest.raises(Problem, match=r"status 3 as it started. disk is full$"):
        start_broker(log=log)
    assert log.read_text() == "an older run\ndisk is full\n"


def test_broker_that_never_listens_is_given_up_and_ended(fake_broker):
    fake_broker("exec sleep 600")
    before = psutil.Process().children()
    with pytest.raises(Problem, match="did not listen"):
        start_broker(timeout=0.2)
    assert psutil.Process().children() == before


async def test_owned_broker_ends_when_its_owner_is_killed():
    broker = broker_of_a_killed_owner()
    await eventually(lambda: not broker.is_running())


def test_detached_broker_outlives_its_owner_and_is_stopped_by_its_stored_identity():
    broker = broker_of_a_killed_owner(detached=True)
    try:
        assert broker.is_running()
    finally:
        broker.stop()
    assert not broker.is_running()


def test_process_that_inherited_a_stored_pid_is_left_alone():
    with start_broker() as broker:
        earlier = replace(broker.process, created=broker.process.created - 60)
        assert not earlier.is_running()
        earlier.stop()
        assert ProcessIdentity(**asdict(broker.process)).is_running()


def test_suspended_process_that_ignores_sigterm_is_killed():
    stubborn = ["sh", "-c", "trap '' TERM; echo; exec sleep 600"]
    with subprocess.Popen(stubborn, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        os.kill(child.pid, signal.SIGSTOP)
        ProcessIdentity.of(child.pid).stop(grace=0.1)
    assert child.returncode == -signal.SIGKILL
