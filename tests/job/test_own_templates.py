"""`--templates` and `gptlaunch templates`."""

import json
import re
import shutil
from pathlib import Path

import jinja2.meta
import pytest

from launcher.templating import built_in_folder, built_in_names, new_environment
from tests.support.commands import ROOT, TINY, call, dry_run, real, refusal
from tests.support.runs import recorded

OWN = "--templates mine"


def write(name, text):
    Path("mine").mkdir(exist_ok=True)
    Path("mine", name).write_text(text)


def edit(name, old, new):
    """Returns the line at which the change begins."""
    text = (built_in_folder() / name).read_text()
    write(name, text.replace(old, new, 1))
    return text[: text.index(old)].count("\n") + 1


@pytest.mark.parametrize(
    "options",
    ["-g 4 --mp 2 --precision fp16", "--backend fsdp --partition big --time 60", "--backend colossalai --zero 3"],
)
def test_copies_of_the_built_in_ones_render_the_same_files(options):
    assert call("templates --out mine").code == 0
    assert dry_run(options, "-p 29555", OWN)["files"].keys() == dry_run(options)["files"].keys()
    ours = dry_run(options, "-p 29555 --out run")["files"]
    shutil.rmtree("run")
    assert dry_run(options, "-p 29555 --out run", OWN)["files"] == ours
    assert "nothing is ever overwritten" in refusal("--out mine", command="templates")


def test_a_run_keeps_its_templates_and_resumes_without_the_folder(train):
    edit("ds_config.json.j2", "{\n", '{\n  "steps_per_print": {{ job.steps * 2 }},\n')
    write("notes.txt.j2", '{% include "_part.j2" %} of {{ job.parameters > 0 }}')
    write("_part.j2", "{{ job.steps }} steps")
    train(TINY, OWN, "-s 2 --out run")
    shutil.rmtree("mine")
    train("--resume run -s 3")
    assert json.loads(Path("run/ds_config.json").read_text())["steps_per_print"] == 6
    assert Path("run/notes.txt").read_text() == "3 steps of True"
    assert len(recorded("run")) == 3 and not Path("run/_part").exists()


def test_ones_own_launch_script_starts_the_job():
    edit("launch.sh.j2", 'exec "', 'export GREETING={{ job.args[0] | shell }}\nexec nice "')
    Path("greet.py").write_text("import os; print(os.environ['GREETING'])")
    assert "$(echo x) y" in real("run --backend fsdp --script greet.py", OWN, "-- '$(echo x) y'").out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ job.batch_size }}", "there is no value 'batch_size'"),
        ("{{ job.model_spec | tojson }}", "there is no value 'model_spec'"),
        ("{{ nothing | shell }}", "'nothing' is undefined"),
        ("{{ 1 | no_such_filter }}", "No filter named"),
        ("{{ job.__class__.__mro__ }}", "unsafe"),
        ("{{ job.update(steps=1) }}", "unsafe"),
        ("{% include '../secret' %}", "there is no template"),
        ("{% include 'notes.txt.j2' %}", "without end"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ job.backend * 10**18 }}", "more memory than there is"),
        ("{% for a in range(10**9) %}{% endfor %}", "Range too big"),
        ("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nests deeper"),
        ("{% if 1 %}" * 20 + "{% endif %}" * 20, "nests deeper"),
    ],
    ids=lambda value: value[:24],
)
def test_an_error_names_the_file_and_the_line(text, expected):
    write("notes.txt.j2", f"one\ntwo\n{text}\n")
    error = refusal(OWN, "--out run")
    assert "mine/notes.txt.j2, line 3" in error and expected in error
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("ds_config.json.j2", '  "data_types": {', "  data_types: {", "it is not JSON"),
        ("ds_config.json.j2", '"stage": {{ job.zero | tojson }}', '"stage": 3', "stage is 3, and the job has 1"),
        ("ds_config.json.j2", '"stage":', '"reduce_scater": true, "stage":', "reduce_scatter"),
        ("ds_config.json.j2", '"stage":', '"sub_group_size": "auto", "stage":', "only the file of -d"),
        ("ds_config.json.j2", '"stage":', '"reduce_scatter": "much", "stage":', "reduce_scatter"),
        ("optimizer.j2", "{{ job.batch | tojson }}", "64", "is 64, and the job has 4"),
        ("fsdp.json.j2", '"cpu_offload"', '"prefetch": 2, "cpu_offload"', "prefetch is not a key"),
        ("launch.sh.j2", "set -e", "set -e )", "bash rejects it"),
    ],
)
def test_what_they_render_is_checked(name, old, new, expected):
    line = edit(name, old, new)
    error = refusal(OWN, "--backend fsdp" if "fsdp" in name else "")
    assert f"mine/{name}, near line {line}," in error and expected in error


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("launch.sh.j2", "#!/bin/bash\ntrue\n", "does not start the job"),
        ("job.json.j2", "{}", "a name that a run folder cannot spare"),
        ("report.html.j2", "", "has its own page"),
        ("extra.json.j2", "{", "it is not JSON"),
        ("big.j2", "x" * 100_000, "larger than the limit"),
        ("big.j2", "{{ 'x' * 300000 }}", "renders more than the limit"),
        ("ds_config.json", "{}", "holds 0 files that end in .j2"),
    ],
    ids=lambda value: value[:24],
)
def test_files_that_cannot_work_are_refused(name, text, expected):
    write(name, text)
    assert expected in refusal(OWN)


def test_a_template_as_windows_saves_it_renders_the_same():
    write("._launch.sh.j2", "\0")
    text = (built_in_folder() / "launch.sh.j2").read_text()
    Path("mine/launch.sh.j2").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert dry_run(OWN, "-p 29555")["files"]["launch.sh"] == dry_run("-p 29555")["files"]["launch.sh"]


def test_the_manual_lists_every_value_that_a_built_in_template_takes():
    templates = new_environment(jinja2.Environment, jinja2.FileSystemLoader(built_in_folder()))
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/templates.md").read_text()))
    for name in built_in_names():
        assert (
            jinja2.meta.find_undeclared_variables(templates.parse((built_in_folder() / name).read_text())) <= documented
        )


def test_a_key_that_is_left_out_and_options_that_a_template_passes_on_cause_no_complaint():
    edit("ds_config.json.j2", '  "communication_data_type": {{ job.grad_dtype | tojson }},\n', "")
    write("train.yaml.j2", "lr: {{ job.lr }}")
    Path("train.py").touch()
    assert "communication" not in dry_run(OWN, "--script train.py --script-args hf")["files"]["ds_config.json"]
    assert not any("--lr" in text for text in dry_run(OWN, "--script train.py --lr 0.1")["warnings"])


def test_the_values_that_the_manual_calls_true_or_false_are_that_for_a_script():
    Path("train.py").touch()
    edit("ds_config.json.j2", "{\n", '{\n  "wall_clock_breakdown": {{ torch_adam | tojson }},\n')
    write("notes.txt.j2", "{{ is_script }} {{ knows_model }}")
    files = dry_run(OWN, "--script train.py --device cpu")["files"]
    assert json.loads(files["ds_config.json"])["wall_clock_breakdown"] is True
    assert files["notes.txt"] == "True False"
