"""Reports from real exporters, read over HTTP, through Prometheus, and after they are all gone."""

import json
import os
import signal
import subprocess
import sys
import urllib.error

import pytest

from gpuvitals.cli.main import main
from tests.integration.jobs.test_across_nodes import EVERYWHERE, PATIENCE, QUICK, Cluster
from tests.support.exporter import GPUVITALS, Exporter, isolated_env
from tests.support.prometheus import Prometheus
from tests.support.reports import save, stored_report
from tests.support.tools import RANK_PROCESS
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_a_hung_job_is_explained_after_it_and_every_exporter_are_gone(tmp_path, capsys):
    def ask(node, *words):
        with node.entered():
            status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert status == 0, err
        return out

    targets = ["10.77.0.1:9477", "10.77.0.2:9477"]
    with Cluster(tmp_path, 2) as cluster:
        slurm = {"SLURM_JOB_ID": 4722, "SLURM_ARRAY_JOB_ID": 4715, "SLURM_ARRAY_TASK_ID": 7}
        exporters = [cluster.gpuvitals(rank, "serve", EVERYWHERE, *QUICK) for rank in range(2)]
        for rank in range(2):
            train = cluster.train("tcp://10.77.0.1:23456", rank, 2)
            home = {"GPUVITALS_STATE_DIR": tmp_path / "home"}
            cluster.gpuvitals(rank, "run", "--no-serve", *train, **slurm, **home)
        with cluster.outside.entered():
            prometheus = cluster.enter_context(Prometheus(tmp_path / "prometheus", targets))
        login = (cluster.outside, "--prometheus", prometheus.url)

        def on_the_login_node(*words):
            return ask(login[0], *words, *login[1:])

        eventually(lambda: cluster.whole(0)["ranks"][1]["steps"] > 20, PATIENCE)
        (tmp_path / "stuck-1").touch()

        def listed():
            (job,) = json.loads(on_the_login_node("jobs", "--json")) or [None]
            return job and job["verdict"]["state"] == "hung" and job

        job = eventually(listed, PATIENCE, interval=0.5)
        assert (job["running"], job["verdict"]["ranks"], job["world_size"]) == (True, [1], 2)
        assert "rank 1 (node-b) is stuck in read_labels" in on_the_login_node("why", "4715_7")

        for index in range(2):
            os.kill(cluster.local(index)["ranks"][0]["pid"], signal.SIGTERM)

        def ended():
            report = json.loads(on_the_login_node("report", "4722", "--json"))
            return not report["running"] and report["verdict"]["state"] == "failed" and report

        report = eventually(ended, PATIENCE, interval=0.5)
        assert [(r["host"], bool(r["step"])) for r in report["ranks"]] == [
            ("node-a", True),
            ("node-b", True),
        ]
        eventually(lambda: len(list(tmp_path.glob("home/reports/*.json"))) == 2, PATIENCE)
        for exporter in exporters:
            exporter.kill()
            exporter.wait()

        for folder in ("node-0/state", "node-1/state", "home"):
            why = ("why", "4715_7", "--json", "--state-dir", tmp_path / folder)
            job = json.loads(ask(cluster.outside, *why))
            verdict = job["verdict"]
            assert (verdict["ranks"], verdict["cause"]) == ([1], "compute"), folder
            assert verdict["location"]["function"] == "read_labels"
            assert "hung" in [period["verdict"]["state"] for period in job["timeline"]]
        assert "state=hung cause=compute ranks=1" in (tmp_path / "node-0/serve.log").read_text()


def test_an_exporter_serves_its_reports_after_the_retention(tmp_path, capsys):
    env = isolated_env(tmp_path)
    save(tmp_path / "state", stored_report(job_id="earlier"))
    torn = save(tmp_path / "state", stored_report(job_id="torn"))
    torn.write_text("{")
    with Exporter("--sample.interval=100ms", "--job.retention=1s", env=env) as exporter:
        job = [sys.executable, RANK_PROCESS, "crash"]
        subprocess.run(job, input=b"3\n", env=os.environ | env, capture_output=True)
        eventually(lambda: not exporter.json("/reports/crash")["running"])
        # The report can be written before any snapshot has the job.
        eventually(lambda: exporter.metrics().value("gpuvitals_reports_up") == 1)
        eventually(lambda: not exporter.json()["jobs"])

        assert main(["why", "--url", exporter.url, "crash"]) == 0
        out, err = capsys.readouterr()
        assert "raised ValueError" in out.splitlines()[0]
        assert f"{torn}: it is corrupt" in err
        assert {job["job_id"] for job in exporter.json("/reports")["jobs"]} == {"crash", "earlier"}
        assert [job["job_id"] for job in exporter.json("/reports?limit=1")["jobs"]] == ["crash"]
        for path, status in (("/reports/torn", "404"), ("/reports?limit=0", "400")):
            with pytest.raises(urllib.error.HTTPError, match=status):
                exporter.get(path)

        assert main(["jobs", "--prometheus", exporter.url]) == 1
        assert "status 404" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_costs_only_the_report(tmp_path):
    (tmp_path / "state").touch()
    env = os.environ | isolated_env(tmp_path)
    with Exporter("--sample.interval=100ms", env=env) as exporter:
        run = [*GPUVITALS, "run", "--no-serve", f"--web.listen-address={exporter.address}"]
        job = [*run, sys.executable, RANK_PROCESS, "job"]
        result = subprocess.run(job, input="", env=env, capture_output=True, text=True)
        assert result.returncode == 0
        assert result.stderr.startswith("gpuvitals: finished cleanly")
        assert "no report: " in result.stderr
        eventually(lambda: exporter.json()["jobs"][0]["verdict"]["state"] == "finished")
        assert exporter.metrics().value("gpuvitals_reports_up") == 0
        assert exporter.json()["failed_stages"] == []
        assert exporter.log().count("no reports are kept") == 1


def test_the_demos_report_says_that_it_is_simulated_and_is_not_kept(tmp_path, capsys):
    save(tmp_path / "state", stored_report(job_id="real"))
    with Exporter(command="demo", env=isolated_env(tmp_path)) as demo:
        (job,) = eventually(lambda: demo.json("/reports")["jobs"])
        for command in ("report", "jobs"):
            assert main([command, "--url", demo.url]) == 0
            assert "SIMULATED" in capsys.readouterr().out
    assert job["job_id"] != "real"
    assert len(list(tmp_path.glob("state/reports/*"))) == 1
