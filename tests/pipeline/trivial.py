"""Jobs that take no time, for the real worker to run."""

import os
import time
from pathlib import Path

from qpipe.facts import Facts
from qpipe.jobs import Input, Job
from qpipe.spec.fields import Reference


class Answer(Facts):
    text: str
    cores: int
    started: float
    ended: float


class Echo(Job):
    """Answers with its text, after those of its file, its code and its parent."""

    text: str = ""
    file: Path | None = None
    code: Reference | None = None
    parent: Input | None = None
    seconds: float = 0

    @classmethod
    def function(cls):
        return f"{__name__}:run"


class Wide(Echo):
    processes = 8


def run(job, out):
    from qpipe.worker.process import share, usercode

    started = time.time()
    print("working")
    time.sleep(job.seconds)
    if job.text == "raise":
        raise ValueError("as asked")
    if job.text == "abort":
        os.abort()
    if job.text == "edit":
        job.file.write_text("edited meanwhile")
    parts = [
        job.file.read_text() if job.file else "",
        usercode.running(job.code)(usercode.load(job.code, ()))() if job.code else "",
        job.parent.facts(Answer).text if job.parent else "",
    ]
    timed = {"started": started, "ended": time.time()} if job.seconds else {"started": 0, "ended": 0}
    return Answer(text="".join(parts) + job.text, cores=share.cores, **timed)
