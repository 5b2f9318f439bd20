"""Writes scripts and models to rehearse, and stands in for a hub and a tracker."""

import contextlib
import hashlib
import http.server
import json
import textwrap
import threading
from pathlib import Path

from tests.support.commands import call

GIB = 2**30
SCRIPTS = Path(__file__).with_name("own_scripts")
ONE_GPU = "--backend fsdp --hardware a100-80gb"
# This has Llama 3.1 8B's width and vocabulary.
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "num_hidden_layers": 2, "vocab_size": 128256, "dtype": "bfloat16"}
LLAMA["architectures"] = ["LlamaForCausalLM"]
LLAMA_PARAMETERS = 2 * 128256 * 4096 + 2 * (2 * 4096**2 + 2 * 4096 * 1024 + 3 * 4096 * 14336 + 2 * 4096) + 4096
TRAINER = """\
import torch, transformers as hf
(arguments,) = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses()
def load(name="model", **settings):
    return hf.AutoModelForCausalLM.from_pretrained(name, **settings)
def rows(count=4096, length=1024):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (count, length))]
"""
HF = "--script-args hf --precision bf16"
TRAIN = "trainer = hf.Trainer(load(), arguments, train_dataset=rows()); trainer.train()"


def script(*parts):
    Path("train.py").write_text("\n".join(map(textwrap.dedent, parts)))
    return "--script train.py"


def model_folder(name="model", **changes):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(LLAMA | changes))


def rehearsed(*options, outcome="fits"):
    result = call("rehearse --json", *options)
    assert result.json.get("outcome") == outcome, result.err
    assert result.code == {"fits": 0, "does not fit": 1, "fails": 1, "unknown": 2}[outcome]
    return result.json


@contextlib.contextmanager
def serving(folder=None):
    """Yields its address, and a list that gets each request's method, path and bytes of answer."""
    seen = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def answer(self):
            file = Path(folder or "nowhere", self.path.rpartition("/")[2])
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(404 if not content else 206 if "Range" in self.headers else 200)
            if "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                content = content[first : last + 1]
            headers = {
                "Content-Length": len(content),
                "ETag": hashlib.sha1(file.name.encode()).hexdigest(),
                "X-Repo-Commit": "a" * 40,
            }
            for name, value in (headers | ({} if content else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(name, str(value))
            self.end_headers()
            seen.append((self.command, self.path, self.wfile.write(content) if self.command == "GET" else 0))

        do_GET = do_HEAD = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()
