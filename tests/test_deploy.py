"""The files in deploy/ against a real Prometheus, dpkg and systemd."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import urllib.parse

import pytest
import yaml
from harness import (
    CACHE,
    MIB,
    NO_DAEMON,
    PACKAGES,
    SHAPES,
    STEADY,
    TESTS,
    assert_rate,
    eventually,
    fetch,
    in_cgroup,
    leakwatch,
)

DEPLOY = TESTS.parent / "deploy"


def test_the_rules_pass_their_unit_tests():
    subprocess.run(["promtool", "test", "rules", "leakwatch.rules.test.yml"], cwd=DEPLOY, check=True)


@pytest.mark.parametrize("values", [[], ["--set=webConfigSecret=web,serviceMonitor.labels.release=main,port=9900"]])
def test_the_chart_renders_a_daemon_that_is_scraped_with_the_shipped_rules(values, tmp_path):
    helm = CACHE / "helm/bin/helm"
    subprocess.run([helm, "lint", "--strict", DEPLOY / "chart", *values], check=True)
    rendered = subprocess.check_output([helm, "template", "gpu", DEPLOY / "chart", *values])
    kinds = {document["kind"]: document for document in yaml.safe_load_all(rendered)}
    assert kinds["PrometheusRule"]["spec"] == yaml.safe_load((DEPLOY / "leakwatch.rules.yml").read_text())
    pod, service, monitor = kinds["DaemonSet"]["spec"]["template"], kinds["Service"], kinds["ServiceMonitor"]["spec"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    [container] = pod["spec"]["containers"]
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"] == container["ports"][0]["name"]
    (tmp_path / "leakwatch.toml").write_text(kinds["ConfigMap"]["data"]["leakwatch.toml"])
    (tmp_path / "web.yml").touch()
    arguments = [re.sub(r"/etc/leakwatch(-web)?", str(tmp_path), word) for word in container["args"]]
    assert f"address: :{container['ports'][0]['containerPort']}" in leakwatch(*arguments, "--check").stdout


@pytest.fixture
def prometheus(tmp_path):
    """Starts one on the shipped configuration, with other targets and a faster pace."""
    servers = []

    def start_one(*watchers):
        config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "2s")
        (tmp_path / "prometheus.yml").write_text(
            config.replace('["127.0.0.1:9847"]', json.dumps([w.address for w in watchers]))
        )
        shutil.copy(DEPLOY / "leakwatch.rules.yml", tmp_path)
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
        with (tmp_path / "log").open("w") as log:
            servers.append(subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=log))
        eventually(lambda: "Server is ready" in (tmp_path / "log").read_text())
        address = re.search(r'"Listening on" address=(\S+)', (tmp_path / "log").read_text())[1]
        return lambda route, **query: json.loads(
            fetch(f"http://{address}/api/v1/{route}?{urllib.parse.urlencode(query)}")
        )["data"]

    yield start_one
    for server in servers:
        server.kill()
        server.wait()


def test_prometheus_alerts_on_the_leaking_host_and_feeds_the_dashboard(
    start, daemon, memory_cgroup, prometheus, tmp_path_factory
):
    watchers = []
    for step, shape in enumerate(["steady", "idle"]):
        # The leak is a minute from this limit after one minute, and ends after two without reaching it.
        cgroup = memory_cgroup(520 * MIB, f"slurm/job_7/step_{step}")
        start(*in_cgroup(cgroup), sys.executable, SHAPES, shape)
        watchers.append(daemon("--cgroup", cgroup, "--suspect-after", "30s", folder=tmp_path_factory.mktemp("host")))
    ask, line = prometheus(*watchers), "{}:{}".format(*STEADY)

    def firing():
        return [alert for alert in ask("alerts")["alerts"] if alert["state"] == "firing"]

    eventually(lambda: sum(alert["annotations"]["summary"].endswith(line) for alert in firing()) == 2, 100)
    assert {(alert["labels"]["alertname"], alert["labels"]["instance"]) for alert in firing()} == {
        ("LeakSuspected", watchers[0].address),
        ("OutOfMemoryWithinTheHour", watchers[0].address),
    }
    [fastest] = ask("query", query="job_id:leakwatch_process_memory_bytes:top1_deriv10m")["result"]
    assert (fastest["metric"]["job_id"], fastest["metric"]["instance"]) == ("slurm-7", watchers[0].address)
    for panel in json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            result = ask("query", query=re.sub(r"\$\w+", ".*", target["expr"]))["result"]
            assert result or "gpu" in target["expr"], panel["title"]


@pytest.mark.busy
def test_the_package_installs_and_works_with_the_units_capabilities(start, tmp_path):
    [package], root = PACKAGES.glob("*.deb"), tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    shutil.copy("/var/lib/dpkg/status", root / "var/lib/dpkg")
    # With /run hidden, the package's scripts leave this machine's systemd alone.
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-"]
    subprocess.run([*private, "dpkg", f"--root={root}", "--force-script-chrootless", "--install", package], check=True)
    for file in [
        "man/man1/leakwatch-inspect.1.gz",
        "bash-completion/completions/leakwatch",
        "doc/leakwatch/docs/limits.md",
    ]:
        assert (root / "usr/share" / file).stat().st_size > 0
    binary, unit = root / "usr/bin/leakwatch", (root / "lib/systemd/system/leakwatch.service").read_text()
    subprocess.run([binary, "daemon", "--config", root / "etc/leakwatch/leakwatch.toml", "--check"], check=True)

    (tmp_path / "leakwatch.service").write_text(unit.replace("/usr/bin/leakwatch", str(binary)))
    verdict = subprocess.run(
        ["systemd-analyze", "verify", "--man=no", tmp_path / "leakwatch.service"], capture_output=True
    )
    assert (verdict.returncode, verdict.stderr) == (0, b"")

    kept = ",".join(f"+{name.lower()}" for name in re.findall(r"CAP_(\w+)", unit))
    job = start("/usr/bin/python3", "-", "steady", stdin=SHAPES.open(), user=65534)
    command = [
        "setpriv",
        "--no-new-privs",
        f"--bounding-set=-all,{kept}",
        binary,
        "inspect",
        str(job.pid),
        "--for",
        "8",
    ]
    report = json.loads(subprocess.check_output([*command, "--format", "json", "--socket", NO_DAEMON], cwd="/"))
    assert_rate(report, ("<stdin>", STEADY[1]), 4 * MIB)
    assert report["gaps"] == [] and report["overhead"]["windows"] > 0 and report["holders"]

    [tarball] = PACKAGES.glob("*.tar.gz")
    with tarfile.open(tarball) as archive:
        assert (
            archive.extractfile(f"{tarball.name.removesuffix('.tar.gz')}/usr/bin/leakwatch").read()
            == binary.read_bytes()
        )
