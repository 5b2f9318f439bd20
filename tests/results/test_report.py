"""The report, as headless Chromium shows it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from launcher.results.plots import MOST_POINTS
from launcher.results.scales import window_for
from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, call, dry_run, refusal

TITLES = ["Loss", "Learning rate", "Gradient norm", "Throughput, tokens/s", "Peak memory, GiB"]
TRACES = "plots._fullData.map(t => ({axis: t.yaxis, mode: t.mode, x: Array.from(t.x), y: Array.from(t.y)}))"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def show(browser):
    """Opens the report of some runs. It must load nothing else, and raise no error or warning."""
    page, troubles = browser.new_page(offline=True), []
    # A busy machine takes a while over the plotting library.
    page.set_default_timeout(180_000)
    page.on("pageerror", troubles.append)
    page.on("dialog", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url.endswith("/alone/page.html") or troubles.append(request.url))

    def show(*runs):
        result = call("report --out alone/page.html", *runs)
        assert result.code == 0, result.err
        page.goto(Path("alone/page.html").absolute().as_uri())
        return page

    yield show
    page.close()
    assert troubles == []


def rows(page, table):
    return [[cell.strip() for cell in row.split("\t")] for row in page.locator(f"#{table} tbody tr").all_inner_texts()]


def written_run(name, losses, *options):
    dry_run(TINY, "--out", [name], "-s", len(losses) or 1, *options)
    rest = '"lr": 0.001, "grad_norm": 1.5, "step_time_s": 0.5, "tokens_per_s": 128, "peak_memory_bytes": 1073741824'
    with Path(name, "metrics.jsonl").open("w") as file:
        file.writelines(f'{{"step": {step}, "loss": {loss}, {rest}}}\n' for step, loss in enumerate(losses, 1))
    return RunFolder(name)


@pytest.mark.wide
def test_real_runs_are_plotted_beside_their_predictions_and_the_settings_that_differ(train, show):
    first = train(TINY, "-s 6 --eval-every 3 --out runs/first")
    train(TINY, "-s 6 --eval-every 3 --out runs/second --backend fsdp --lr 3e-3")
    page, metrics = show("runs/first runs/second"), first.read_metrics()
    assert page.locator(".annotation-text").all_text_contents() == TITLES
    assert page.locator(".legendtext").all_text_contents() == ["first", "second"]
    assert page.locator(".scatterlayer path.js-line").count() == 10
    loss, validation, *others = page.evaluate(TRACES)[:6]
    assert (loss["x"], loss["y"]) == ([1, 2, 3, 4, 5, 6], [record["loss"] for record in metrics])
    assert (validation["x"], validation["y"]) == ([3, 6], [metrics[2]["val_loss"], metrics[5]["val_loss"]])
    keys = (("lr", 1), ("grad_norm", 1), ("tokens_per_s", 1), ("peak_memory_bytes", 2**30))
    assert [trace["y"] for trace in others] == [[record[key] / unit for record in metrics] for key, unit in keys]

    assert rows(page, "summary")[0][:4] == ["first", "completed", "6 of 6", f"{metrics[-1]['loss']:.4f}"]
    assert rows(page, "differing") == [
        ["backend", "deepspeed", "fsdp"],
        ["lr", "0.001", "0.003"],
        ["min_lr", "0.0001", "0.0003"],
    ]
    predicted = call("plan --json", TINY).json["step_time_s"]
    measured = np.median([record["step_time_s"] for record in metrics[1:]])
    assert rows(page, "predicted")[0][1:5] == [
        "cpu",
        f"{predicted:.3g}",
        f"{measured:.3g}",
        f"{predicted / measured - 1:+.0%}",
    ]

    page.locator(".legendtoggle").first.click()
    page.wait_for_selector(".scatterlayer path.js-line >> nth=5", state="detached")
    assert page.locator(".scatterlayer path.js-line").count() == 5


@pytest.mark.wide
def test_users_text_stays_text(show):
    name = "<img src=x onerror=alert(1)> <b>&amp; {{7*7}} %{y} $x$ é"
    error = "</pre></script><script>alert(2)</script><a href='x'>here</a>"
    written_run(name, [3, 2], "--env", [f"NOTE={error}"]).update_status(state="failed", error=error)
    written_run("plain\udcff", [3, 1])
    page = show([name, "plain\udcff"])
    assert page.locator(".legendtext").all_text_contents() == [name, "plain\\udcff"]
    assert rows(page, "summary")[0][0] == name
    assert page.locator("pre.error").text_content() == f"{name}: {error}"
    assert error in rows(page, "differing")[0][1]
    page.locator(".nsewdrag").first.hover(position={"x": 5, "y": 50}, force=True)
    assert name[:25] in page.locator(".hoverlayer").text_content()
    assert page.locator("img, a[href], b").count() == 0
    assert show([name]).title() == f"{name} · gptlaunch"


@pytest.mark.full
def test_a_million_steps_are_thinned_and_keep_a_spike_of_one_step(show):
    losses = (3 + np.random.default_rng(0).random(10**6)).round(3).tolist()
    losses[654_321], losses[1000] = 50, "null"
    written_run("long", losses)
    page = show("long")
    lowest, highest, mean = page.evaluate(TRACES)[:3]
    assert len(mean["x"]) == MOST_POINTS
    assert mean["x"][-1] == 10**6
    assert (min(lowest["y"]), max(highest["y"])) == (3, 50)
    assert highest["x"][highest["y"].index(50)] == pytest.approx(654_322, abs=10**6 / MOST_POINTS)
    assert mean["y"] == pytest.approx([3.5] * MOST_POINTS, abs=0.15)
    assert "not finite in 1 of its steps" in page.inner_text("body")
    assert Path("alone/page.html").stat().st_size < 6e6


@pytest.mark.wide
def test_runs_that_are_unstarted_diverged_or_still_writing_are_shown_as_they_are(show):
    written_run("unstarted", [])
    assert "nothing to plot" in show("unstarted").inner_text("body")
    written_run("diverged", [5, "null"])
    with written_run("writing", [4]).metrics.open("a") as file:
        file.write('{"step": 2, "lo')
    summary = rows(show("unstarted diverged writing diverged/"), "summary")
    assert [row[2:4] for row in summary] == [["- of 1", "-"], ["2 of 2", "-"], ["1 of 1", "4.0000"]]


def test_a_run_copied_from_a_cluster_is_reported_without_slurm_or_its_secrets(monkeypatch):
    Path("ds.json").write_text('{"comet": {"enabled": false, "api_key": "hidden-1"}, "steps_per_print": 77}')
    folder = written_run("run", [3, 2], "-d ds.json --setup 'export TOKEN=hidden-2'")
    folder.submission_note("slurm").write_text("17")
    folder.update_status(state="running")
    monkeypatch.setenv("PATH", "")
    assert call("report run --json").json["runs"][0]["state"] == "running"
    page = Path("report.html").read_text()
    assert "<dt>steps_per_print</dt><dd>77</dd>" in page
    assert "hidden-1" not in page
    assert "hidden-2" not in page


def test_a_report_replaces_only_a_report_and_names_what_it_cannot_read():
    folder = written_run("run", [3, 2])
    assert call("report run").code == call("report run").code == 0
    assert "only an earlier report" in refusal("run --out run/job.json", command="report")
    assert "only an earlier report" in refusal("run --out run", command="report")
    assert "not a run folder" in refusal("run nowhere", command="report")
    with folder.metrics.open("a") as file:
        file.write("oops\n")
    assert "Line 3 of run/metrics.jsonl" in refusal("run", command="report")
    folder.job_file.write_text(json.dumps(folder.read_job().document | {"format": 2}))
    assert "Upgrade gptlaunch" in refusal("run", command="report")


@pytest.mark.parametrize(
    ("options", "own_steps"), [("--out new", [6, 7]), ("-g 2", [6, 7]), ("--lr 0.002", [2, 3, 4, 5, 6, 7])]
)
def test_speeds_come_from_the_steps_of_the_layout_that_is_shown(train, options, own_steps):
    train(TINY, "-s 4 --backend fsdp --out run")
    folder = train("--resume run -s 7", options)
    speeds = [record["tokens_per_s"] for record in folder.read_metrics() if record["step"] in own_steps]
    assert call("report --json", folder.path).json["runs"][0]["tokens_per_s"] == np.median(speeds)


def test_speeds_start_again_when_a_llamas_own_option_changes(train):
    train(TINY, "--arch llama -s 4 --backend fsdp --out run")
    folder = train("--resume run -s 7 --window 4")
    speeds = [record["tokens_per_s"] for record in folder.read_metrics() if record["step"] in (6, 7)]
    assert call("report --json", folder.path).json["runs"][0]["tokens_per_s"] == np.median(speeds)


def test_a_branch_that_has_made_no_step_shows_no_speed(train):
    train(TINY, "-s 2 --backend fsdp --out run")
    dry_run("--resume run -s 4 --out new")
    shown = call("report new --json").json["runs"][0]
    assert (shown["steps"], shown["tokens_per_s"], shown["peak_memory_bytes"]) == (2, None, None)
    assert "tokens/s" not in call("status new").out


def after_choosing(page, *controls):
    for control in controls:
        page.click(f"#axes [{control}]")
    return page.evaluate(
        "redraw().then(() => ({x: plots._fullLayout.xaxis, y: plots._fullLayout.yaxis}))"
        ".then(({x, y}) => ({title: x.title.text, type: y.type, range: y.range}))"
    )


@pytest.mark.wide
def test_a_diverged_run_does_not_flatten_the_others_and_the_axes_can_be_changed(show):
    written_run("good", [5, 4, 3, 2])
    written_run("diverged", [5, 40, 9000, "null"])
    written_run("script", []).metrics.write_text('{"step": 10, "loss": 4}\n{"step": 20, "loss": 3}\n')
    page = show("good diverged script")
    low, high = page.evaluate("plots._fullLayout.yaxis.range")
    assert 1.5 < low < 2 and 5 < high < 6
    assert page.inner_text("#leaving").endswith("Loss: diverged.")

    assert after_choosing(page, "value=tokens")["title"] == "tokens"
    assert page.evaluate(TRACES)[0]["x"] == [64, 128, 192, 256]
    assert page.inner_text("#lacking").endswith("tokens: script.")
    logarithmic = after_choosing(page, "value=seconds", "name=log-y")
    assert page.evaluate(TRACES)[0]["x"] == [0.5, 1, 1.5, 2]
    assert (logarithmic["title"], logarithmic["type"]) == ("seconds of training", "log")
    assert 5 < 10 ** logarithmic["range"][1] < 6
    assert 10 ** after_choosing(page, "value=step", "name=everything")["range"][1] > 9000
    assert page.evaluate(TRACES)[0]["x"] == [1, 2, 3, 4]


def test_runs_that_only_start_from_other_losses_are_shown_whole():
    assert window_for({"scratch": np.array([11.0, 7, 4]), "tuned": np.array([2.5, 2.7, 2.2])}, 1.5) is None
