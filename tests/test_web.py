"""--web.config.file, against Python's TLS client and certificates from openssl."""

import base64
import http.client
import ssl
import subprocess
import sys

import pytest
from harness import SHAPES, eventually, leakwatch

# The example of the exporter toolkit's tests.
USER, PASSWORD, HASH = "carol", "carol123", "$2y$10$qRTBuFoULoYNA7AQ/F3ck.trZBPyjV64.oA4ZsSBCIWvXuvQlQTuu"
TLS = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n"
CLIENTS = "  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert\n"


@pytest.fixture
def folder(tmp_path):
    """With an authority, and the certificates that it signed for a server and two clients."""
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 1".split()
    for name, alias in [("ca", None), ("server", "IP:127.0.0.1"), ("scraper", "DNS:scraper"), ("other", "DNS:other")]:
        signed = f"-CA ca.crt -CAkey ca.key -addext subjectAltName={alias} -addext basicConstraints=CA:FALSE".split()
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*new, *files, *(signed if alias else [])], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


@pytest.fixture
def serve(folder, start, daemon):
    def serve_with(text):
        (folder / "web.yml").write_text(text)
        address = daemon(
            "--pid", start(sys.executable, SHAPES, "idle").pid, "--web.config.file", folder / "web.yml"
        ).address

        def get(login=None, client=None, is_tls=True, newest=ssl.TLSVersion.TLSv1_3):
            """`None` if there is no answer."""
            context = ssl.create_default_context(cafile=folder / "ca.crt")
            context.maximum_version = newest
            if client:
                context.load_cert_chain(folder / f"{client}.crt", folder / f"{client}.key")
            secure = http.client.HTTPSConnection(address, context=context, timeout=10)
            connection = secure if is_tls else http.client.HTTPConnection(address, timeout=10)
            headers = {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()} if login else {}
            try:
                connection.request("GET", "/metrics", headers=headers)
                return connection.getresponse()
            except (OSError, http.client.HTTPException):
                return None

        return get

    return serve_with


def test_only_the_right_password_over_tls_gets_metrics(serve):
    headers = "http_server_config:\n  http2: false\n  headers:\n    X-Frame-Options: deny\n"
    get = serve(f"\ufeff{TLS}{headers}basic_auth_users:\n  {USER}: {HASH}\n".replace("\n", "\r\n"))
    answer = get(f"{USER}:{PASSWORD}")
    assert b"leakwatch_build_info" in answer.read() and answer.headers["X-Frame-Options"] == "deny"
    for login in [None, f"{USER}:wrong", f"{USER}:", f"other:{PASSWORD}"]:
        answer = get(login)
        assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Basic")
    assert get(f"{USER}:{PASSWORD}", is_tls=False) is None


def test_a_client_needs_an_allowed_certificate_and_version(serve):
    get = serve(f"{TLS}{CLIENTS}  client_allowed_sans: [scraper]\n  min_version: TLS13\n")
    assert get(client="scraper").status == 200
    assert [get(), get(client="other"), get(client="scraper", newest=ssl.TLSVersion.TLSv1_2)] == [None] * 3


def test_a_changed_file_applies_without_a_restart_and_a_bad_one_serves_nobody(serve, folder):
    get = serve("# Nothing yet.\n")
    assert get(is_tls=False).status == 200
    (folder / "web.yml").write_text(f"basic_auth_users: {{{USER}: plain}}")
    eventually(lambda: get(is_tls=False) is None)
    (folder / "web.yml").write_text(TLS + "rate_limit: {interval: 1h, burst: 1}")
    assert eventually(get).status == 200 and get().status == 429


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"basic_auth_users: {{{USER}: {PASSWORD}}}", "htpasswd"),
        (f"basic_auth_users: {{{USER}: {HASH[:-4]}}}", "no bcrypt hash"),
        (TLS.replace("server.key", "other.key"), "its own key"),
        (TLS.replace("server.crt", "server.key"), "no certificate"),
        (TLS.replace("server.key", "server.crt"), "no private key"),
        (TLS.replace("server.crt", "missing.crt"), "cannot read"),
        (TLS.replace("  key_file: server.key\n", ""), "both cert_file and key_file"),
        (TLS + "  client_ca_file: ca.crt", "client_auth_type"),
        (TLS + "  max_version: TLS11", "allow TLS12"),
        (TLS.replace("tls_server", "tls_sever"), "unknown field `tls_sever_config`"),
        ("tls_server_config: [", "line"),
    ],
)
def test_a_bad_file_is_refused_at_the_start(folder, text, words):
    (folder / "web.yml").write_text(text)
    done = leakwatch("daemon", "--check", "--web.config.file", folder / "web.yml")
    assert done.returncode == 1 and words in done.stderr and "web.yml" in done.stderr
    assert PASSWORD not in done.stderr
