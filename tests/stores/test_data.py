"""Data that is read from a real S3 server."""

import itertools
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from launcher.cli.commands.run import run
from launcher.data.samples import Samples
from launcher.preflight.check import check_job
from launcher.preflight.request import Purpose
from launcher.problems import Failure
from launcher.render.files import render
from launcher.runner.write_run import written
from tests.support import token_formats
from tests.support.commands import call, refusal, words
from tests.support.runs import QUICK, curve
from tests.support.scripts import done

pytestmark = pytest.mark.wide
JOB = f"{QUICK} --device cpu --vocab 300 --batch 4 -s 400"
WRITERS = {
    "megatron": token_formats.megatron,
    "llm.c": token_formats.llm_c,
    "npy": token_formats.npy(np.int32),
    "datatrove": token_formats.datatrove(np.uint16),
    "datatrove's index": token_formats.datatrove(np.uint16, metadata=False),
}


def write_shards(count, write=token_formats.llm_c, tokens=700):
    Path("shards").mkdir()
    for number in range(count):
        write(f"shards/web_{number:04}", np.random.default_rng(number).integers(8, 300, tokens))
    return Path("shards")


def samples_of(data, out):
    request = run.request_from(words(JOB, "--out", out, "--data", [data]))
    with check_job(request, Purpose.RUN) as asked, written(asked, render(asked.job, asked.site)) as checked:
        return Samples(checked.job, checked.streams, "training", Path(out)), checked.streams


def first_batches(samples, count=20):
    return np.stack(list(itertools.islice(samples.read_ahead(0, 0), count)))


@pytest.mark.thinned(pytest.mark.full, keep_every=15)
@pytest.mark.parametrize("name", ["", "/web", "/*_000[12].*"], ids=["folder", "prefix", "pattern"])
@pytest.mark.parametrize("kind", WRITERS)
def test_shards_give_the_samples_and_the_identity_that_they_have_on_a_disk(s3, kind, name):
    url = s3.new_url()
    s3.upload(write_shards(3, WRITERS[kind]), url)
    (here, own), (there, stored) = samples_of(f"shards{name}", "here"), samples_of(f"{url}{name}", "there")
    assert (first_batches(here) == first_batches(there)).all()
    assert (own[0].identity, stored[0].label) == (stored[0].identity, f"{url}{name}")
    shadows = [path for path in Path(".data").rglob("*") if path.is_file()]
    assert sum(path.stat().st_blocks for path in shadows) == 0


@pytest.mark.full
def test_a_listing_of_over_a_thousand_shards_is_whole(s3):
    url = s3.new_url()
    s3.upload(write_shards(1100, tokens=40), url)
    assert samples_of(url, "there")[1][0].identity == samples_of("shards", "here")[1][0].identity


@pytest.mark.full
def test_prepared_tokens_and_text_train_as_from_a_disk(s3, train):
    url = s3.new_url()
    Path("corpus").mkdir()
    for name in ("a", "b"):
        Path(f"corpus/{name}.txt").write_text("".join(f"{name}{number} is {number**2}.\n" for number in range(900)))
    done(call("prepare corpus/a.txt --tokenizer bytes --out corpus/tokens"))
    s3.upload(Path("corpus"), url)
    for out, top in (("here", "corpus"), ("there", url)):
        data = f"--data {top}/tokens:2 --data {top}/b.txt:1 --val-data {top}/tokens.bin"
        done(train.command(QUICK, "-g 2 -s 4", data, "--out", out))
    assert curve("there") == curve("here")
    done(train.command("--resume there -s 6"))


@pytest.mark.full
def test_reading_ahead_is_bounded_and_outlasts_an_absence(s3):
    url, is_away = s3.new_url(), threading.Event()
    s3.upload(write_shards(2), url)
    expected, samples = first_batches(samples_of("shards", "here")[0], 300), samples_of(url, "there")[0]
    s3.reset()
    s3.mishap = lambda request: "cut" if is_away.is_set() else None
    batches = samples.read_ahead(0, 0)
    read = [next(batches)]
    while (count := len(s3.requests)) != (time.sleep(1) or len(s3.requests)):
        continue
    assert 256 * 4 < count < 280 * 4
    is_away.set()
    read += itertools.islice(batches, 250)
    threading.Timer(5, is_away.clear).start()
    read += itertools.islice(batches, 49)
    assert (np.stack(read) == expected).all()


def test_a_shard_that_is_replaced_fails_the_run_and_a_wrong_url_is_explained(s3):
    url = s3.new_url()
    s3.upload(write_shards(1), url)
    samples = samples_of(url, "there")[0]
    samples.window(0)
    s3.write(f"{url}/web_0000.bin", Path("shards/web_0000.bin").read_bytes()[:-2] + b"\1\0")
    with pytest.raises(Failure, match=f"{url}/web_0000.bin has changed"):
        samples.window(1)
    assert f"--data {url}/wbe is not a file, a folder or a prefix. {url} holds web_0000.bin" in refusal(
        "--data", f"{url}/wbe"
    )
    assert "NoSuchBucket" in refusal("--data s3://no-such-bucket/web")
