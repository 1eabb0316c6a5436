"""The HTML report in a browser, profiles in their tools, and `top` in a terminal."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from harness import LEAKWATCH, NO_DAEMON, PROGRAMS, SHAPES, STEADY, eventually, leakwatch
from playwright.sync_api import sync_playwright


def write_report(pid, format, path):
    done = leakwatch("inspect", pid, "--for", 8, "--format", format, "-o", path, "--socket", NO_DAEMON)
    assert done.returncode == 0, done.stderr
    return path


@pytest.mark.busy
def test_the_html_report_in_a_browser(start, tmp_path):
    report = write_report(start(sys.executable, PROGRAMS / "oddly_named.py").pid, "html", tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        complaints, requests = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert page.inner_text("h1").startswith("GROWING") and page.inner_text(".holder") == "__main__.kept"
        assert "in <script>" in page.inner_text(".finding") and page.locator("img").count() == 0

        page.fill("#search", "<script>")
        assert float(re.search(r"([\d.]+)%", page.inner_text("#matched"))[1]) > 90
        page.check("#libraries")
        colours = [
            page.locator(f".frame.{kind}").first.evaluate("e => getComputedStyle(e).backgroundColor")
            for kind in ["python", "native"]
        ]
        assert colours[0] != colours[1]

        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

        page.goto(write_report(start(sys.executable, SHAPES, "two_leaks").pid, "html", tmp_path / "two.html").as_uri())
        narrowest = min(page.locator(".frame").all(), key=lambda frame: abs(frame.bounding_box()["width"] - 90))
        name, before = narrowest.get_attribute("title"), narrowest.bounding_box()["width"]
        narrowest.click()
        assert before < 500 and page.get_by_title(name).first.bounding_box()["width"] > 1000
    assert complaints == [] and all(url.startswith("file:") for url in requests)


@pytest.mark.parametrize("index, unit", [("inuse_space", "MB|kB"), ("inuse_objects", "")])
def test_pprof_ranks_the_leaking_function_first(start, build, tmp_path, index, unit):
    profile = write_report(start(build("simple_leak.c")).pid, "pprof", tmp_path / "profile.pb.gz")
    top = subprocess.check_output(["go", "tool", "pprof", "-top", f"-sample_index={index}", profile], text=True)
    assert re.search(rf"cum%\n *[1-9][\d.]*({unit}) .* remember\n", top), top


def test_folded_stacks_stay_one_to_a_line(start, tmp_path):
    folded = write_report(
        start(sys.executable, PROGRAMS / "oddly_named.py").pid, "folded", tmp_path / "folded"
    ).read_text()
    heaviest = max(folded.splitlines(), key=lambda line: int(line.rsplit(" ", 1)[1]))
    assert re.search(r";<module> \(oddly_named.py:\d+\);.*<script> ", heaviest) and "\x1b" not in folded


def test_top_in_a_terminal_and_in_a_pipe(start, daemon, tmp_path):
    idle, leaking = start(sys.executable, SHAPES, "idle"), start(sys.executable, SHAPES, "steady")
    watcher, line = daemon("--pid", idle.pid, "--pid", leaking.pid), "{}:{}".format(*STEADY)
    eventually(lambda: line in leakwatch("top", "--socket", watcher.socket).stdout, 90)
    piped = leakwatch("top", "--socket", watcher.socket).stdout
    assert [row.split()[0] for row in piped.splitlines()] == [
        "PID",
        str(leaking.pid),
        str(idle.pid),
    ] and "\x1b" not in piped
    jobs = json.loads(leakwatch("top", "--format", "json", "--socket", watcher.socket).stdout)
    assert jobs[0]["history_bytes"][-1] > jobs[0]["history_bytes"][0]

    def tmux(*arguments):
        return subprocess.check_output(["tmux", "-u", "-S", tmp_path / "tmux", *map(str, arguments)], text=True)

    def screen(session, *flags):
        return tmux("capture-pane", "-p", "-t", session, *flags)

    try:
        for session, width, variable in [("wide", 130, "NO_COLOR="), ("narrow", 40, "NO_COLOR=1")]:
            tmux(
                "new-session",
                "-d",
                "-s",
                session,
                "-x",
                width,
                "-y",
                30,
                f"{variable} {LEAKWATCH} top --socket {watcher.socket}",
            )
            eventually(lambda session=session: line in screen(session) and "MiB/s" in screen(session))
        assert "█" in screen("wide") and "HISTORY" not in screen("narrow")
        assert [
            bool(re.search(r"\x1b\[[\d;]*3[0-8][;m]", screen(session, "-e"))) for session in ["wide", "narrow"]
        ] == [True, False]
        tmux("send-keys", "-t", "wide", "Enter")
        eventually(lambda: "# @steady" in screen("wide"))
        tmux("send-keys", "-t", "wide", "q", "q")
        eventually(lambda: "wide" not in tmux("list-sessions"))
    finally:
        tmux("kill-server")
    assert "no daemon answers" in leakwatch("top", "--socket", NO_DAEMON).stderr
