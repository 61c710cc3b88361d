"""The cache, failures and the share of cores, with trivial jobs on the real worker."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from qpipe import StageError, UsageError
from qpipe.cache.store import Store
from qpipe.pipeline.reruns import TimeLimit
from qpipe.pipeline.session import Session
from tests.pipeline.trivial import Answer, Echo, Wide
from tests.support import Steps, wait_for

pytestmark = pytest.mark.usefixtures("own_cache")


def run(job, declared=None, **keys):
    """As one command: its answer, and whether the job ran."""
    with Session(**keys) as session:
        result = session.run(job, "export", declared=declared)
        return result.artifact.facts(Answer).text, not result.cached


def in_threads(function, items):
    """What each call returned or raised."""
    with ThreadPoolExecutor(len(items)) as threads:
        futures = [threads.submit(function, item) for item in items]
    return [future.exception() or future.result() for future in futures]


def write(name, text):
    """Keeping the file's time, so that only its content can tell."""
    (path := Path(name).absolute()).parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (1, 1))
    return path


def test_a_job_runs_once_for_each_setting():
    assert [run(Echo(text=text)) for text in "aab"] == [("a", True), ("a", False), ("b", True)]
    assert run(Echo(text="a"), cache=False) == ("a", True)


def test_a_file_counts_by_its_content_and_not_its_place():
    assert run(Echo(file=write("a.txt", "1"))) == ("1", True)
    assert run(Echo(file=write("elsewhere/b.txt", "1"))) == ("1", False)
    assert run(Echo(file=write("a.txt", "2"))) == ("2", True)


def test_a_parent_counts_by_what_it_made():
    with Session() as session:
        parents = [session.run(x, "export").artifact for x in (Echo(text="1"), Echo(file=write("a.txt", "1")), Echo())]
    assert [run(Echo(parent=parent))[1] for parent in parents] == [True, False, True]


@pytest.mark.parametrize("damage", [lambda x: x.write_text("{}"), lambda x: x.write_bytes(b""), Path.unlink])
def test_a_damaged_entry_is_a_miss(own_cache, damage):
    run(Echo(text="a"))
    damage(next(own_cache.rglob("facts.json")))
    assert [run(Echo(text="a")) for _ in range(2)] == [("a", True), ("a", False)]


def test_a_cache_that_cannot_be_written_is_passed_by(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("QPIPE_CACHE_DIR", "file/cache")
    assert [run(Echo(text="a")) for _ in range(2)] == [("a", True)] * 2


def test_an_input_that_changes_under_a_job_is_not_cached():
    with pytest.raises(UsageError, match="file changed while it was being read"):
        run(Echo(text="edit", file=write("a.txt", "1")))
    assert Store(Path(os.environ["QPIPE_CACHE_DIR"])).usage() == {}


def test_commands_side_by_side_do_a_job_once():
    assert sorted(ran for _, ran in in_threads(run, [Echo(seconds=0.2)] * 3)) == [False, False, True]


def test_old_entries_are_pruned_to_the_limit(own_cache, monkeypatch):
    run(Echo(text="old"))
    (old,) = Store(own_cache).usage()
    os.utime(old, (0, 0))
    monkeypatch.setenv("QPIPE_CACHE_SIZE", "1")
    run(Echo(text="new"))
    assert (old.exists(), len(Store(own_cache).usage())) == (False, 1)


def test_the_cache_commands_touch_only_the_cache(own_cache, cli):
    for text in "abcd":
        run(Echo(text=text))
    (own_cache / "mine.txt").touch()
    full = cli("cache", "info", "--json").json
    assert cli("cache", "prune", "--max-size", full["bytes"] // 2, "--json").json["entries"] == 2
    assert [run(Echo(text=text))[1] for text in "da"] == [False, True]
    assert cli("cache", "clear", "--json").json["entries"] == 0
    assert (own_cache / "mine.txt").exists()


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize(("how", "message"), [("raise", "ValueError: as asked"), ("abort", "SIGABRT")])
def test_a_shared_job_fails_once_in_a_command_and_again_in_the_next(how, message, writable, monkeypatch):
    if not writable:
        monkeypatch.setenv("QPIPE_CACHE_DIR", str(write("file", "")))
    for _ in range(2):
        with Session(progress=(steps := Steps())) as session:
            errors = in_threads(lambda job, session=session: session.run(job, "lower"), [Echo(text=how)] * 4)
        assert len(steps.names) == 1
        assert len({id(error) for error in errors}) == 4, "each build locates its own"
        assert {(type(x), x.stage, message in x.message, "working" in x.log) for x in errors} == {
            (StageError, "lower", True, True)
        }


def test_the_same_file_beside_other_imports_does_not_share_a_failure():
    for folder, helper in (("bad", "raise KeyError"), ("good", "TEXT = 'fine'")):
        write(f"{folder}/main.py", "import helper\ndef text(): return helper.TEXT")
        write(f"{folder}/helper.py", helper)
    with Session() as session:
        with pytest.raises(StageError):
            session.run(Echo(code="bad/main.py:text"), "export")
        assert session.run(Echo(code="good/main.py:text"), "export").artifact.facts(Answer).text == "fine"


GATED = """
import os, time
def text():
    while not os.path.exists("open"):
        time.sleep(0.01)
    return ""
"""


def test_a_job_that_was_stopped_runs_again_only_with_more_time():
    def within(limit):
        def watch(seconds):
            if seconds > limit:
                raise TimeLimit("too long")

        try:
            return bool(session.run(job, "export", watch=watch))
        except TimeLimit:
            return False

    job = Echo(code=f"{write('main.py', GATED)}:text")
    with Session(progress=(steps := Steps())) as session:
        assert [(within(0.2), len(steps.names)) for _ in range(2)] == [(False, 1)] * 2
        write("open", "")
        assert (within(600), len(steps.names)) == (True, 2)


@pytest.mark.parametrize("jobs", [1, 3])
def test_the_jobs_at_work_never_hold_more_cores_than_there_are(jobs):
    with Session(jobs=jobs) as session:
        assert session.run(Wide(), "verify").artifact.facts(Answer).cores == jobs
        mixed = [kind(text=str(number), seconds=0.1) for number, kind in enumerate([Echo, Wide] * 3)]
        answers = in_threads(lambda job: session.run(job, "verify").artifact.facts(Answer), mixed)
    assert max(sum(y.cores for y in answers if y.started <= x.started < y.ended) for x in answers) <= jobs


SUPERVISED = """
import os, sys
def text():
    marks = sys.marks = getattr(sys, "marks", 0) + 1
    return f"{os.getppid()} {marks} "
"""


def supervised(text):
    """Its supervisor's process, and how many jobs have left their mark in its own."""
    supervisor, marks, _ = run(Echo(code=f"{write('main.py', SUPERVISED)}:text", text=text))[0].split()
    return int(supervisor), int(marks)


def test_a_supervisor_takes_the_next_job_which_starts_afresh():
    first, second = supervised("a"), supervised("b")
    assert first == second == (first[0], 1)


def test_a_process_that_a_job_leaves_behind_is_killed():
    Path("main.py").write_text("import subprocess\ndef text(): return str(subprocess.Popen(['sleep', '600']).pid)")
    pid = int(run(Echo(code="main.py:text"))[0])

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)


def test_a_supervisor_that_was_killed_while_idle_fails_no_job():
    (killed := psutil.Process(supervised("a")[0])).kill()
    killed.wait(60)
    assert supervised("b")[0] != killed.pid
