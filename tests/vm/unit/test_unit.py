"""The .deb in a Debian guest, its unit started by a real systemd, with a user's leak to find."""

import json
import re
import shutil

import pytest
from guest import boot, debian
from harness import PACKAGES, SHAPES, STEADY, site

# systemd cannot mount in an initramfs.
INIT = """#!/busybox sh
/busybox mount -t tmpfs -o mode=755 none /new && /busybox tar xf /root.tar -C /new && /busybox cp /given/* /new/opt
/busybox cp /given/check.service /new/etc/systemd/system
exec /busybox switch_root /new /lib/systemd/systemd --unit=check.service
"""
SERVICE = """[Unit]
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
ExecStart=/bin/bash /opt/check.sh
StandardOutput=file:/dev/ttyS1
StandardError=inherit
"""
CHECK = """dpkg --install /opt/*.deb && systemctl enable --now leakwatch
as_user() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
until as_user leakwatch top >/dev/null 2>&1 || [ $SECONDS -gt 200 ]; do sleep 1; done
mkdir -m 700 /home/user; cp /opt/shapes.py /home/user; chown -R 65534 /home/user
systemd-run --unit=training --uid=65534 python3 /home/user/shapes.py steady
job=$(systemctl show --value --property=MainPID training)
sleep 5
echo REPORT $(as_user leakwatch inspect $job --for 45 --format json | tr -d '\\n*')
exec 3<>/dev/tcp/127.0.0.1/9847; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3
grep -E '^leakwatch_(probe_up|site)' <&3
grep -E 'NoNewPrivs|Seccomp:' /proc/$(systemctl show --value --property=MainPID leakwatch)/status
systemctl stop leakwatch; systemctl show --property=Result,NRestarts leakwatch; journalctl --unit=leakwatch
"""


@pytest.mark.parametrize("kernel", ["6.1", "6.12"])
def test_the_hardened_unit_finds_a_users_leak(kernel, tmp_path):
    root, archive = tmp_path / "root", debian("systemd-root.tar", "--variant=apt", "--include=systemd,python3,dbus")
    for folder in ["new", "given"]:
        (root / folder).mkdir(parents=True)
    for source, name in [(shutil.which("busybox"), "busybox"), (archive, "root.tar"), (SHAPES, "given")]:
        shutil.copy(source, root / name)
    shutil.copy(next(PACKAGES.glob("*.deb")), root / "given")
    for name, text in [("init", INIT), ("given/check.service", SERVICE), ("given/check.sh", CHECK)]:
        (root / name).write_text(text)
    (root / "init").chmod(0o755)
    said = boot(kernel, tmp_path, timeout=500).read_text()
    print(re.sub("REPORT .*", "", said))
    assert re.search(r"NoNewPrivs:\s+1\s+Seccomp:\s+2", said) and "Result=success" in said and "NRestarts=0" in said
    assert re.findall(r"^leakwatch_probe_up.* (\d)", said, re.M) == ["1"] * 6
    answer = json.loads(re.search("REPORT (.*)", said)[1])["answer"]
    assert (answer["holder"], site(answer["kept_at"])) == ("__main__.kept", STEADY)
    assert "@steady" in answer["kept_at"]["source"]
