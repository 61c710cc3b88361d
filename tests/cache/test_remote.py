"""The remote cache, with trivial jobs on the real worker, and real servers on loopback."""

import functools
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import urllib.request
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

import qpipe
from qpipe.cache import builds
from qpipe.pipeline.session import Progress, Session
from qpipe.text import without_credentials
from tests.pipeline.trivial import Answer, Echo
from tests.support import QPIPE, rerun, wait_for

SECRET = "hunter2-hunter2"


@pytest.fixture
def machine(monkeypatch):
    """Gives the following commands a cache of their own, and a remote."""

    def become(name, remote="shared"):
        monkeypatch.setenv("QPIPE_CACHE_DIR", str(Path(name).absolute()))
        monkeypatch.setenv("QPIPE_REMOTE_CACHE", remote)

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return become


class Said(Progress):
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)


def run(*jobs):
    """As one build of a spec in this folder: each answer with whether its job ran, and the warnings."""
    (spec := Path("jobs.yaml")).touch()
    with Session(progress=(said := Said())) as session:
        results = [session.run(job, "export", declared={}) for job in jobs]
        builds.record(session.store, spec, [], session.entries)
        return [(x.artifact.facts(Answer).text, not x.cached) for x in results], said.lines


@pytest.fixture
def pushed(machine, cli):
    machine("first")
    run(Echo(text="a"), Echo(text="b"))
    assert not Path("shared").exists(), "a build only reads"
    assert [cli("cache", "push", "--json").json["entries"] for _ in range(2)] == [2, 0]


@contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


class Guarded(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if "Authorization" in self.headers and self.path.endswith(f"?token={SECRET}"):
            super().do_GET()
        else:
            self.send_error(403)


@pytest.mark.usefixtures("pushed")
def test_a_miss_is_read_from_a_folder_and_kept(machine):
    machine("second")
    assert run(Echo(text="a"), Echo(text="c")) == ([("a", False), ("c", True)], [])
    shutil.rmtree("shared")
    assert run(Echo(text="a")) == ([("a", False)], [])


@pytest.mark.usefixtures("pushed")
def test_over_http_it_is_read_and_never_written_and_no_credential_shows(machine, cli):
    with serving(functools.partial(Guarded, directory="shared")) as host:
        machine("second", f"http://me:{SECRET}@{host}/?token={SECRET}")
        assert run(Echo(text="a"), Echo(text="c")) == ([("a", False), ("c", True)], [])
        refusal = cli("cache", "push")
        assert (refusal.status, "can only be read" in refusal.err, SECRET in refusal.err) == (2, True, False)
        machine("third", f"http://me:{SECRET}@{host}/?token=not-{SECRET}")
        answers, (warning,) = run(Echo(text="a"), Echo(text="b"))
    assert answers == [("a", True), ("b", True)]
    assert (f"http://{host}/ cannot be reached (HTTP status 403)" in warning, SECRET in warning) == (True, False)


class Unlisted(http.server.SimpleHTTPRequestHandler):
    """As a bucket behind a web server."""

    def send_error(self, code, *_):
        super().send_error(403 if code == 404 else code)


@pytest.mark.usefixtures("pushed")
def test_a_server_that_refuses_missing_names_serves_the_others(machine):
    with serving(functools.partial(Unlisted, directory="shared")) as host:
        machine("second", f"http://{host}")
        assert run(Echo(text="c"), Echo(text="a")) == ([("c", True), ("a", False)], [])


@pytest.mark.usefixtures("pushed")
def test_a_misspelled_path_is_not_silent(machine):
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=".")) as host:
        machine("second", f"http://{host}/shard")
        answers, (said,) = run(Echo(text="a"), Echo(text="b"))
    assert (answers, "check its name" in said) == ([("a", True), ("b", True)], True)


@pytest.mark.usefixtures("pushed")
@pytest.mark.parametrize("failure", [503, 429, "cut short"])
def test_a_failure_that_passes_is_retried(machine, failure):
    failed = set()

    class Flaky(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path in failed:
                return super().do_GET()
            failed.add(self.path)
            if failure != "cut short":
                return self.send_error(failure)
            with self.send_head() as file:
                return self.wfile.write(file.read(9))

    with serving(functools.partial(Flaky, directory="shared")) as host:
        machine("second", f"http://{host}")
        assert run(Echo(text="a")) == ([("a", False)], [])
    assert len(failed) == 3


@pytest.mark.usefixtures("pushed")
@pytest.mark.parametrize("scheme", ["http", "https", "s3"])
def test_requests_go_through_the_proxy(machine, monkeypatch, scheme):
    asked = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(407)

        do_CONNECT = do_GET

    if scheme == "s3":
        pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    monkeypatch.setenv("QPIPE_REMOTE_TIMEOUT", "300")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with serving(Proxy) as proxy, serving(Guarded) as host:
        for name, value in credentials("tester", f"https://{host}").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HTTP_PROXY" if scheme == "http" else "HTTPS_PROXY", f"http://{proxy}")
        machine("second", "s3://team/cache" if scheme == "s3" else f"{scheme}://{host}")
        _, (warning,) = run(Echo(text="a"))
    assert (host in asked[0], "cannot be reached" in warning) == (True, True)


def test_the_users_code_and_so_the_log_never_gets_the_url(machine):
    machine("first", f"file://{Path.cwd()}/{SECRET}")
    Path("main.py").write_text("import os\ndef text(): return str(dict(os.environ))")
    assert SECRET not in run(Echo(code="main.py:text"))[0][0][0]


@pytest.mark.parametrize(
    "url",
    [
        f"s3://key:{SECRET}@bucket/x",
        f"https://me:a/{SECRET}@b@host/",
        f"https://host/x?sig=a@{SECRET}",
        f"http://me:{SECRET}#@host",
    ],
)
def test_credentials_are_left_out_of_any_url(url, cli, monkeypatch):
    monkeypatch.setenv("QPIPE_CACHE_DIR", url)
    result = cli("cache", "info")
    assert (result.status, "QPIPE_REMOTE_CACHE" in result.err, list(Path().iterdir())) == (2, True, [])
    assert SECRET not in result.err + without_credentials(url)


def with_other_facts(archive):
    with zipfile.ZipFile(archive) as packed:
        files = {name: packed.read(name) for name in packed.namelist()}
    with zipfile.ZipFile(archive, "w") as packed:
        for name, data in files.items():
            packed.writestr(name, data.replace(b'"text":"', b'"text":"wrong '))


def swapped(files):
    first, second = (file.read_bytes() for file in files)
    files[0].write_bytes(second)
    files[1].write_bytes(first)


@pytest.mark.usefixtures("pushed")
@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.zip", lambda files: [file.write_bytes(file.read_bytes()[:200]) for file in files]),
        ("*.zip", lambda files: list(map(with_other_facts, files))),
        ("*.zip", lambda files: list(map(Path.unlink, files))),
        ("*.zip", swapped),
        ("*.json", lambda files: [file.write_text("<html>") for file in files]),
        ("*.json", swapped),
    ],
)
def test_a_damaged_remote_is_a_miss_and_one_warning_and_the_next_push_mends_it(machine, cli, pattern, damage):
    damage(list(Path("shared").rglob(pattern)))
    machine("second")
    answers, (warning,) = run(Echo(text="a"), Echo(text="b"))
    assert (answers, "damaged" in warning) == ([("a", True), ("b", True)], True)
    assert cli("cache", "push", "--json").json["entries"] == 2
    machine("third")
    assert run(Echo(text="a"), Echo(text="b")) == ([("a", False), ("b", False)], [])


def test_a_server_that_never_answers_is_asked_once(machine, monkeypatch):
    monkeypatch.setenv("QPIPE_REMOTE_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        machine("first", f"http://127.0.0.1:{silent.getsockname()[1]}")
        answers, (warning,) = run(Echo(text="a"), Echo(text="b"))
        # Held open, since aiohttp repeats a request when the server hangs up on it.
        with silent.accept()[0]:
            silent.setblocking(False)
            with pytest.raises(BlockingIOError):
                silent.accept()
    assert (answers, "no answer within 1 s" in warning) == ([("a", True), ("b", True)], True)


def test_an_entry_serves_only_where_its_code_imported_the_same(machine, cli):
    Path("main.py").write_text("from config import TEXT\ndef text(): return TEXT")
    for name, config, runs in (
        ("first", "1", True),
        ("second", "2", True),
        ("third", "1", False),
        ("fourth", "2", False),
    ):
        machine(name)
        Path("config.py").write_text(f"TEXT = {config!r}")
        assert run(Echo(code="main.py:text"))[0] == [(config, runs)]
        cli("cache", "push")


@pytest.mark.slow
def test_a_whole_build_hits_without_a_compiler_and_no_code_is_shared(spec, machine, cli):
    machine("first")
    first = qpipe.build(spec(target="ethos-u55-128", outputs=["c-api"]))
    assert cli("cache", "push").status == 0
    names = {name for archive in Path("shared").rglob("*.zip") for name in zipfile.ZipFile(archive).namelist()}
    assert "program.pte" in names
    assert not [name for name in names if name.endswith(".so") or name.startswith("array")]

    machine("second")
    environment = os.environ | {"CXX": "no-such-compiler"}
    result = subprocess.run(
        [*QPIPE, "build", "model.yaml", "--out", "again", "--json"], env=environment, capture_output=True
    )
    report = qpipe.Report.model_validate_json(result.stdout)
    assert (rerun(report), report.pte.sha256, result.stderr) == ([], first.pte.sha256, b"")
    assert Path("again/model.c").read_bytes() == Path("build/model/model.c").read_bytes()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def credentials(user, endpoint, secret=SECRET):
    """All that an S3 client needs, so that it looks nowhere else."""
    return {
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def minio(port):
    program = shutil.which("minio") or pytest.skip("MinIO is not installed")
    settings = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", "certificates", "disk"]

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"):
            return True

    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            wait_for(is_ready)
            yield server
        finally:
            server.kill()


@contextmanager
def relay(port, limit, act):
    """Passes bytes to and from a port, and acts once so many have passed one way on a connection."""

    def pump(source, sink):
        passed = 0
        with suppress(OSError):
            while data := source.recv(1 << 14):
                if passed <= limit < (passed := passed + len(data)):
                    act()
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while client := sockets.enter_context(listener.accept()[0]):
                try:
                    server = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
                except OSError:
                    client.close()
                    continue
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as sockets:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]


def without_the_right_to_list(endpoint):
    """Credentials that the server's token service has cut down to reading and writing objects."""
    tokens = pytest.importorskip("botocore.session").get_session()
    client = tokens.create_client(
        "sts", "us-east-1", endpoint_url=endpoint, aws_access_key_id="tester", aws_secret_access_key=SECRET
    )
    allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:PutObject"], "Resource": ["arn:aws:s3:::team/*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    given = client.assume_role(RoleArn="arn:aws:iam::0:role/builder", RoleSessionName="ci", Policy=policy)[
        "Credentials"
    ]
    access = credentials(given["AccessKeyId"], endpoint, given["SecretAccessKey"])
    return access | {"AWS_SESSION_TOKEN": given["SessionToken"]}


def test_an_s3_server_as_a_user_who_may_not_list_the_bucket(machine, cli, monkeypatch):
    s3fs, port = pytest.importorskip("s3fs"), free_port()
    endpoint = f"http://127.0.0.1:{port}"
    Path("disk/team").mkdir(parents=True)
    monkeypatch.setenv("QPIPE_REMOTE_TIMEOUT", "300")

    def become(cache, access, bucket="team"):
        machine(cache, f"s3://{bucket}/cache")
        monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
        for name, value in access.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    with minio(port):
        become("first", limited := without_the_right_to_list(endpoint))
        with pytest.raises(PermissionError):
            s3fs.S3FileSystem().ls("team")
        with pytest.raises(PermissionError):
            s3fs.S3FileSystem().cat_file("team/absent")
        _, (note,) = run(Echo(text="a"), Echo(text="b"))
        assert note.startswith("note: the remote cache s3://team/cache shows no entries")
        assert [cli("cache", "push", "--json").json["entries"] for _ in range(2)] == [2, 0]
        become("second", limited)
        assert run(Echo(text="c"), Echo(text="a")) == ([("c", True), ("a", False)], [])

        for cache, access, bucket, cause in (
            ("third", credentials("tester", endpoint), "teem", "there is no such bucket"),
            ("fourth", credentials("tester", endpoint, "mistyped"), "team", "SignatureDoesNotMatch"),
        ):
            become(cache, access, bucket)
            _, (warning,) = run(Echo(text="a"))
            refusal = cli("cache", "push")
            assert (cause in warning, cause in refusal.err, refusal.status) == (True, True, 3)


@pytest.mark.slow
def test_an_s3_server_and_its_death_in_mid_transfer(spec, machine):
    pytest.importorskip("s3fs")
    port, path = free_port(), spec(target="cortex-m4")
    Path("disk/team").mkdir(parents=True)

    def command(cache, through, *arguments):
        machine(cache, "s3://team/cache")
        access = credentials("tester", f"http://127.0.0.1:{through}") | {"QPIPE_REMOTE_TIMEOUT": "5"}
        result = subprocess.run([*QPIPE, *arguments, "--json"], env=os.environ | access, capture_output=True, text=True)
        assert SECRET not in result.stdout + result.stderr
        return result.returncode, json.loads(result.stdout), result.stderr

    def built(cache, through):
        status, report, said = command(cache, through, "build", path)
        assert (status, report["pte"]["sha256"]) == (0, first.pte.sha256)
        return all(stage["cached"] for stage in report["stages"]), said.count("warning: the remote cache")

    machine("first", "")
    first = qpipe.build(path)
    with minio(port) as server, relay(port, 30_000, server.kill) as cut:
        assert command("first", cut, "cache", "push")[0] == 3
        assert server.wait()
    with minio(port) as server:
        assert command("first", port, "cache", "push")[1]["entries"] > 0
        assert built("second", port) == (True, 0)
        with relay(port, 30_000, server.kill) as cut:
            assert built("third", cut) == (False, 1)
        assert server.wait()
