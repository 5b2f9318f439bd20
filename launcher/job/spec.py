"""The Job. Each option is declared here once; flags, file keys, help and the reference come from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.job import cluster_values as cluster
from launcher.job import values as kinds
from launcher.job.scheduler_names import scheduler_names
from launcher.job.values import Kind, choice, count, whole

# Help and completion need only the options, so these are imported when they are first asked for.
if TYPE_CHECKING:
    from launcher.layout import Layout
    from launcher.models.base import ModelSpec

JOB_FORMAT = 1
# These modules of ours are launched as a --script is. Run folders store their names.
PROXY = "launcher.worker.proxy"
CALIBRATION = "launcher.worker.calibrate"


class Option(NamedTuple):
    section: str
    # One word for its section or for several: a topic of `run --help`, and a table of the file that `init` writes.
    group: str
    kind: Kind
    default: Any
    help: str
    aliases: tuple[str, ...]
    # Describes the default of an option whose value is worked out from the others.
    derived: str


def describe_default(option: Option) -> str:
    if option.derived:
        return option.derived
    if isinstance(option.default, bool):
        return "on" if option.default else "off"
    values = option.default if isinstance(option.default, tuple) else [option.default]
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values if value is not None)


def _section(title: str, group: str) -> Any:
    def option(kind: Kind, default: Any, help: str, *aliases: str, derived: str = "") -> Any:
        metadata = {"option": Option(title, group, kind, default, help, aliases, derived)}
        if isinstance(default, dict):
            return field(default_factory=dict, metadata=metadata)
        return field(default=default, metadata=metadata)

    return option


_layout = _section("Layout", "layout")
_batch = _section("Batch and length", "batch")
_model = _section("Model", "model")
_llama = _section("Model, with --arch llama", "model")
_experts = _section("Model, with --experts", "model")
_backend = _section("Backend and memory", "backend")
_speed = _section("Speed", "backend")
_optimizer = _section("Optimizer", "optimizer")
_data = _section("Data and evaluation", "data")
_tracking = _section("Tracking", "tracking")
_saving = _section("Checkpoints and restarts", "checkpoints")
_own = _section("Bring your own", "script")
_planning = _section("Planning", "planning")
_launch = _section("Launch", "launch")
_container = _section("Containers", "cluster")
_queued = _section("Slurm and Kubernetes", "cluster")
_slurm = _section("Slurm", "cluster")
_kubernetes = _section("Kubernetes", "cluster")


@dataclass(frozen=True, repr=False, eq=False)
class Job:
    # fmt: off
    gpus: int = _layout(whole(1, 1024), 1, "GPUs on each node, or CPU processes if it has none.", "-g",
                        derived="1, or the hostfile's slots")
    nodes: int = _layout(whole(1, 16384), 1, "Nodes. dp = nodes x gpus / (mp x pp x cp).", "-n",
                         derived="1, or all the hosts")
    mp: int = _layout(whole(1, 1024), 1, "Tensor-parallel size.", "-m", "--tp")
    pp: int = _layout(whole(1, 4096), 1, "Pipeline stages.")
    interleave: int = _layout(whole(1, 256), 1, "Model chunks per pipeline stage.")
    sequence_parallel: bool = _layout(kinds.SWITCH, False, "Shard activations by token in the tensor group.")
    shard_size: int = _layout(whole(1), 1, "HSDP: shard over this many data-parallel ranks and replicate across "
                              "such groups.", derived="dp x cp")
    cp: int = _layout(whole(1, 1024), 1, "Context-parallel size: split each sequence over this many ranks.")
    ep: int = _layout(whole(1, 1024), 1, "Expert-parallel size: spread the experts over this many of the dp ranks.")

    batch: int = _batch(whole(1), 4, "Sequences per micro-batch on each data-parallel rank.", "-b",
                        derived="4, or less to divide the global batch")
    accum: int = _batch(whole(1), 1, "Micro-batches per optimizer step.", derived="1, or from the global batch")
    global_batch: int = _batch(whole(1), 4, "Sequences per optimizer step.", derived="batch x accum x dp")
    steps: int = _batch(count(1), 50, "Optimizer steps in the whole job, such as 500 or 10k.", "-s")
    tokens: int | None = _batch(count(1, 10**15, any_case=True), None, "The job's length in tokens, such as 10B, in "
                                "place of --steps.")
    epochs: float | None = _batch(kinds.POSITIVE, None, "The job's length in passes over the training data, in "
                                  "place of --steps.")

    arch: str = _model(choice("gpt2", "llama"), "gpt2", "The model's family. llama also covers Mistral, Qwen 2 and 3, "
                       "SmolLM, Mixtral and Qwen3-MoE.")
    model: str | None = _model(kinds.PATH_OR_NAME, None, "Take the shape from a Hugging Face model or config.json, "
                               "without its weights.")
    layers: int = _model(whole(1, 16384), 2, "Transformer blocks.", "-l")
    hidden: int = _model(whole(1, 2**20), 128, "Hidden size.", "-h")
    heads: int = _model(whole(1, 16384), 8, "Attention heads.", "-e")
    seq: int = _model(kinds.length(1), 1024, "Tokens per sequence, such as 2048 or 128k.", "-q")
    vocab: int = _model(whole(2), 256, "Vocabulary size.", derived="from the data")
    max_positions: int = _model(kinds.length(1), 1024, "The longest sequence that the model takes.",
                                derived="seq")
    dropout: float = _model(kinds.FRACTION, 0.0, "Dropout on embeddings, attention and residuals.")
    attention: str = _model(choice("flash", "plain"), "flash", "plain stores the score matrix.")

    kv_heads: int | None = _llama(whole(1, 16384), None, "Key and value heads, each shared by a group of heads.",
                                  derived="heads")
    head_dim: int | None = _llama(whole(1, 2**20), None, "A head's width.", derived="hidden / heads")
    ffn: int | None = _llama(whole(1, 2**22), None, "The MLP's inner width.",
                             derived="8/3 of hidden, rounded up to a multiple of 256")
    rope_theta: float = _llama(kinds.ABOVE_ONE, 10000.0, "The base of the rotary positions' wavelengths.")
    rope_scaling: str = _llama(kinds.ROPE_SCALING, "none", "Stretch the positions: linear:4, llama3:8, or "
                               "yarn:4:32768 with the original length last.")
    norm_eps: float = _llama(kinds.POSITIVE, 1e-5, "RMSNorm's epsilon.")
    window: int = _llama(kinds.length(0), 0, "Attend to the last N tokens only; 0 attends to all.")
    tie_embeddings: bool = _llama(kinds.SWITCH, False, "Use the token table as the output layer too.")
    qkv_bias: bool = _llama(kinds.SWITCH, False, "Add biases to queries, keys and values, as Qwen 2 does.")
    qk_norm: bool = _llama(kinds.SWITCH, False, "Normalise each head's queries and keys, as Qwen 3 does.")

    experts: int = _experts(whole(0, 10**6), 0, "Replace each block's MLP by this many experts; 0 keeps it.")
    top_k: int | None = _experts(whole(1, 10**6), None, "The experts that each token goes to.", derived="2")
    expert_ffn: int | None = _experts(whole(1, 2**22), None, "An expert's inner width.", derived="the MLP's")
    norm_top_k: bool = _experts(kinds.SWITCH, True, "Scale the weights of a token's experts to add up to 1. With "
                                "--top-k 1 the default is off, except for a Mixtral.")
    router_loss: float = _experts(kinds.NOT_NEGATIVE, 0.01, "The weight of each layer's load-balancing loss.")

    backend: str = _backend(choice("deepspeed", "fsdp", "colossalai"), "deepspeed", "The training framework.")
    precision: str = _backend(choice("bf16", "fp16", "fp32"), "bf16", "16-bit modes keep fp32 master weights.",
                              derived="bf16, or fp16 on a card without it")
    grad_dtype: str = _backend(choice("fp32", "bf16", "fp16"), "fp32", "Type in which gradients are accumulated "
                               "and reduced.", derived="fp32, or the weights' with -d or a script")
    zero: int = _backend(whole(0, 3), 1, "Shard over dp: 1 optimizer state, 2 gradients too, 3 parameters too.",
                         derived="1, or the nearest that the backend allows")
    offload: str = _backend(choice("none", "optimizer", "all"), "none", "What is kept in host memory.")
    placement: str = _backend(choice("static", "auto"), "static", "auto lets ColossalAI's Gemini move parameters "
                              "to the host as GPU memory fills.")
    recompute: str = _backend(choice("none", "selective", "full"), "none", "Activations to recompute: the "
                              "attention core, or whole blocks.", derived="none, or full with -c")
    ckpt_layers: int = _backend(whole(1), 1, "Recompute whole blocks, in chunks of N.", "-c", derived="1")

    compile: bool = _speed(kinds.SWITCH, False, "Compile the blocks and the loss with torch.compile.")
    tf32: bool = _speed(kinds.SWITCH, False, "Let a GPU do the matrix products of an fp32 job in TF32.")

    optimizer: str = _optimizer(choice("adamw", "adamw8bit"), "adamw", "adamw8bit keeps 8-bit moments.")
    lr: float = _optimizer(kinds.POSITIVE, 1e-3, "Peak learning rate. With --init-from the default is 5e-5.")
    min_lr: float = _optimizer(kinds.NOT_NEGATIVE, 1e-4, "Learning rate after the decay.", derived="lr / 10")
    betas: tuple[float, float] = _optimizer(kinds.BETAS, (0.9, 0.95), "Adam's betas.")
    eps: float = _optimizer(kinds.POSITIVE, 1e-8, "Adam's epsilon.")
    weight_decay: float = _optimizer(kinds.NOT_NEGATIVE, 0.1, "Decay of matrices; biases and norms have none.")
    clip: float = _optimizer(kinds.NOT_NEGATIVE, 1.0, "Largest gradient norm; 0 turns clipping off.")
    schedule: str = _optimizer(choice("cosine", "linear", "constant", "wsd"), "cosine", "Decay after the warm-up. "
                               "wsd holds the rate until --cooldown-steps before the end.")
    warmup_steps: int = _optimizer(count(0), 5, "Steps of linear warm-up.", derived="from the fraction")
    warmup_fraction: float = _optimizer(kinds.FRACTION, 0.1, "Warm-up as a share of the decay steps.",
                                        derived="0.1")
    decay_steps: int = _optimizer(count(1), 50, "Step at which the decay ends.", derived="steps")
    cooldown_steps: int | None = _optimizer(count(1), None, "Steps of wsd's linear fall. On a branch, they begin "
                                            "at its checkpoint.", derived="a tenth of the decay steps")
    seed: int = _optimizer(whole(0, 2**32 - 1), 1234, "Decides weights, sample order and dropout.")

    data: tuple[str, ...] = _data(kinds.SOURCES, (), "Token files by name, folder or pattern, a text file, or "
                                  "synthetic. Repeat to blend. Without it, a built-in text.")
    val_data: tuple[str, ...] = _data(kinds.SOURCES, (), "Data to validate on, in place of a share of --data. "
                                      "Repeat to blend.")
    token_dtype: str | None = _data(choice(*kinds.TOKEN_TYPES), None, "The type of token files that do not state it.")
    tokenizer: str | None = _data(kinds.PATH_OR_NAME, None, "bytes, a Hugging Face name, or a path.",
                                  derived="the data's or the model's, else bytes")
    split: str = _data(kinds.SPLIT, "949,50,1", "Training, validation and test shares of each source.",
                       derived="949,50,1, unless there are validation shards or --val-data")
    eval_every: int = _data(count(0), 0, "Steps between validations; 0 validates after the last step only.")
    eval_steps: int = _data(count(0), 4, "Global batches per validation; 0 turns validation off.")
    log_every: int = _data(count(1), 1, "Steps between progress reports. Every step is recorded.")
    log_format: str = _data(choice("plain", "megatron"), "plain", "megatron prints the lines that Megatron's "
                            "callers parse, the final test loss among them.")

    tensorboard: bool = _tracking(kinds.SWITCH, False, "Also write the metrics as TensorBoard events, to "
                                  "OUT/tensorboard.")
    wandb: str | None = _tracking(kinds.WANDB_PROJECT, None, "Also send the metrics to this Weights & Biases project.")
    profile: str | None = _tracking(kinds.PROFILED_STEPS, None, "Trace these steps with torch's profiler into "
                                    "OUT/profile, and print where the time went.")

    save: bool = _saving(kinds.SWITCH, True, "Save checkpoints, the last step's among them.")
    save_every: int | str = _saving(kinds.STEPS_OR_TIME, 0, "Also save every N steps, or at a time such as 1h; 0 "
                                    "never does.", derived="30m, keeping the newest two of those")
    keep: int = _saving(whole(0), 0, "Keep only the newest N checkpoints; 0 keeps all.")
    keep_every: int = _saving(count(0), 0, "Spare checkpoints at multiples of this step from --keep.")
    checkpoint_dir: str | None = _saving(kinds.PATH, None, "Where checkpoints go.", derived="OUT/checkpoints")
    resume: str | None = _saving(kinds.PATH_OR_AUTO, None, "Continue a run or checkpoint. auto continues --out if "
                                 "it holds a run, and starts it otherwise.")
    load: str | None = _saving(kinds.PATH, None, "Continue from a checkpoint with the job as given here, not as saved.")
    init_from: str | None = _saving(kinds.PATH_OR_NAME, None, "Take the weights of a Hugging Face model, a run "
                                    "or a checkpoint.")
    max_restarts: int = _saving(whole(0, 10000), 0, "Relaunch a crashed or hung job this many times.")
    min_nodes: int | None = _saving(whole(1, 16384), None, "After losing a node, go on with a spare, or with as few "
                                    "as N nodes.")
    lost_hosts: tuple[str, ...] = _saving(kinds.WORDS, (), "The hosts that this launch does without.")
    before_loss: dict[str, Any] = _saving(kinds.TABLE, {}, "The options that changed for that reason, as they were.")
    hang_timeout: float = _saving(kinds.SECONDS, 1800.0, "Time without progress after which the job counts as "
                                  "hung; 0 waits for ever.", derived="30m, or 0 for a script")
    grace: float = _saving(kinds.SECONDS, 120.0, "Time allowed to finish a step and save after a signal.",
                           derived="2m, or more for a large job")

    deepspeed_config: str | None = _own(kinds.PATH, None, "Your DeepSpeed config. It is translated for the other "
                                        "backends.", "-d")
    deepspeed_keys: dict[str, Any] = _own(kinds.TABLE, {}, "What that config holds besides these options.")
    stated_in_config: tuple[str, ...] = _own(kinds.WORDS, (), 'The options for which it has a value, and not "auto".')
    accelerate_config: str | None = _own(kinds.PATH, None, "Your accelerate YAML. The script sees what accelerate "
                                         "launch would have given it.")
    accelerate_keys: dict[str, Any] = _own(kinds.TABLE, {}, "What that file holds.")
    other_args: str | None = _own(kinds.FLAG_STRING, None, "More flags in one string, in Megatron's spellings or "
                                  "ours.", "-o")
    script: str | None = _own(kinds.SCRIPT, None, "Launch this in place of the built-in trainer. Its arguments "
                              "follow --.")
    script_args: str | None = _own(choice("hf", "megatron", "megatron-lm", "megatron-2020"), None, "Also pass the "
                                   "job as the flags of Hugging Face's TrainingArguments, Megatron-DeepSpeed, "
                                   "Megatron-LM, or Megatron of 2020.")
    args: tuple[str, ...] = _own(kinds.WORDS, (), "The script's arguments. {config} and {out} are filled in.")
    workdir: str | None = _own(kinds.PATH, None, "The folder in which the script runs.", derived="this one")
    integrations: bool = _own(kinds.SWITCH, True, "Follow a script's Hugging Face or Lightning trainer: record its "
                              "steps, save when told to stop, and resume.")
    left_to_script: dict[str, Any] = _own(kinds.TABLE, {}, "The options that nobody set, with their stand-in values.")
    templates: str | None = _own(kinds.PATH, None, "A folder of your own templates. `gptlaunch templates` writes one "
                                 "to start from.")
    template_texts: dict[str, Any] = _own(kinds.TABLE, {}, "What that folder holds.")
    probe: dict[str, Any] = _own(kinds.TABLE, {}, "What a proxy's ranks are to play.")

    hardware: str | None = _planning(kinds.PATH_OR_NAME, None, "What to predict for: v100, a100-40gb, a100-80gb, "
                                     "h100-80gb, h200, b200, gb200, l40s, l4, a10g, rtx-4090, or your own file.",
                                     derived="this machine")
    network_gbps: float | None = _planning(kinds.POSITIVE, None, "A node's total network bandwidth.",
                                           derived="the hardware's")
    auto: bool = _planning(kinds.SWITCH, False, "Take the best layout that plan --search finds.")
    force: bool = _planning(kinds.SWITCH, False, "Launch although the job is not expected to fit.")

    device: str = _launch(choice("auto", "cuda", "cpu"), "auto", "auto uses CPU processes on a machine with no GPU.",
                          derived="auto")
    port: int = _launch(whole(1, 65535), 0, "Rendezvous port.", "-p", derived="a free one")
    python: str | None = _launch(kinds.PROGRAM, None, "The workers' interpreter.", derived="gptlaunch's own")
    out: str = _launch(kinds.PATH, "", "The run folder.", derived="a new one under runs/")
    env: tuple[str, ...] = _launch(kinds.VARIABLES, (), "Set a variable for the ranks, or pass one on. Repeatable.")
    setup: tuple[str, ...] = _launch(kinds.COMMANDS, (), "A shell command to run first, such as module load. "
                                     "Repeatable.")
    launcher: str = _launch(choice(*scheduler_names()), "local", "How the nodes are reached.",
                            derived="from the options below")
    hostfile: str | None = _launch(kinds.PATH, None, "Hosts to reach over ssh.")
    node_rank: int | None = _launch(whole(0), None, "Run only this node's part, under another scheduler.")
    master_addr: str | None = _launch(kinds.ADDRESS, None, "Where the nodes find node 0.", derived="found by trying")

    image: str | None = _container(cluster.IMAGE, None, "Run the ranks in this image.")
    container: str | None = _container(choice("pyxis", "apptainer", "docker"), None, "What runs the image.",
                                       derived="by the image's form, else pyxis on Slurm, else docker")
    mount: tuple[str, ...] = _container(cluster.MOUNTS, (), "One more path for the container to see. Repeatable.")

    name: str | None = _queued(kinds.LINE, None, "The job's name.", derived="the run folder's")
    cpus: int | None = _queued(whole(1, 4096), None, "The CPUs to ask for on each node.", derived="from the plan")
    memory: str | None = _queued(cluster.MEMORY, None, "The memory to ask for on each node, such as 200G.",
                                 derived="from the plan")
    wait: bool = _queued(kinds.SWITCH, False, "Follow the submitted job, and exit as it does.")

    partition: str | None = _slurm(kinds.LINE, None, "The partition.")
    account: str | None = _slurm(kinds.LINE, None, "The account to charge.")
    time: str | None = _slurm(cluster.SLURM_TIME, None, "The time limit. The job saves and requeues before it.")
    sbatch: tuple[str, ...] = _slurm(cluster.SBATCH_LINES, (), "One more #SBATCH line. Repeatable.")
    srun: tuple[str, ...] = _slurm(cluster.SRUN_OPTIONS, (), "One more option for srun. Repeatable.")

    namespace: str | None = _kubernetes(cluster.NAMESPACE, None, "The namespace.", derived="kubectl's")
    volume: tuple[str, ...] = _kubernetes(cluster.VOLUMES, (), "Mount a PersistentVolumeClaim. One must hold --out. "
                                          "Repeatable.")
    queue: str | None = _kubernetes(cluster.LABEL, None, "The Kueue queue to wait in.")
    resource: tuple[str, ...] = _kubernetes(cluster.RESOURCES, (), "One more resource for each Pod, such as "
                                            "rdma/ib=1. Repeatable.")
    secret: tuple[str, ...] = _kubernetes(cluster.SECRETS, (), "A Secret whose keys become variables. Repeatable.")
    # fmt: on

    @cached_property
    def model_spec(self) -> "ModelSpec":
        from launcher.models import FAMILIES, shared_spec

        shape = [getattr(self, name) for name in FAMILIES[self.arch].options]
        return shared_spec(self.arch, *shape)

    @cached_property
    def layout(self) -> "Layout":
        from launcher.layout import shared_layout

        sizes = self.nodes, self.gpus, self.mp, self.pp, self.interleave, self.shard_size
        return shared_layout(*sizes, self.sequence_parallel, self.cp, self.ep)

    @property
    def runs_users_script(self) -> bool:
        return self.script not in (None, PROXY, CALIBRATION)

    @property
    def world_size(self) -> int:
        return self.layout.world_size

    @property
    def dp(self) -> int:
        return self.layout.dp

    @property
    def micro_batch_tokens(self) -> int:
        """Those of one context rank."""
        return self.batch * self.seq // self.cp

    @property
    def saves_checkpoints(self) -> bool:
        return self.save and not self.script

    @property
    def is_trial(self) -> bool:
        """Whether it is a script's trial under `smoke`."""
        return "GPTLAUNCH_SMOKE=1" in self.env

    @property
    def has_own_python(self) -> bool:
        """The ranks have other packages than gptlaunch, and perhaps another syntax."""
        return bool(self.python or self.image)

    @property
    def widens_gradients(self) -> bool:
        return self.grad_dtype == "fp32" and self.precision != "fp32"

    @property
    def uses_tf32(self) -> bool:
        return self.tf32 and self.precision == "fp32" and self.device == "cuda"

    @property
    def logit_padding(self) -> int:
        """Columns added to an unsharded table's logits. A GPU takes slow kernels for a side such as GPT-2's 50,257."""
        if self.device == "cuda" and self.model_spec.vocab_rows(self.mp) % 8:
            return -self.model_spec.vocab % 64
        return 0

    @property
    def last_steady_step(self) -> int:
        """With --schedule wsd."""
        return self.decay_steps - (self.cooldown_steps or 0)

    @property
    def flops_per_step(self) -> int:
        return self.global_batch * self.seq * self.model_spec.flops_per_token(self.seq)

    def changed(self, **changes: Any) -> "Job":
        """`dataclasses.replace`, twenty times as fast, which matters when thousands of layouts are tried."""
        if not changes.keys() <= OPTIONS.keys():
            raise TypeError(f"A job has no option {', '.join(changes.keys() - OPTIONS.keys())}.")
        changed = object.__new__(Job)
        values = vars(changed)
        values.update(vars(self), **changes)
        for cached, read in _CACHED_FROM.items():
            if not read.isdisjoint(changes):
                values.pop(cached, None)
        return changed

    def to_json(self) -> dict[str, Any]:
        from launcher.models import options_of_other_families

        left_out = options_of_other_families(self.arch)
        options = {name: getattr(self, name) for name in OPTIONS if name not in left_out}
        for name in _STORED_ONLY_IF_SET:
            if options[name] == OPTIONS[name].default:
                del options[name]
        if self.experts:
            options |= {"router_loss": self.router_loss, "norm_top_k": self.norm_top_k}
            options["active_parameters"] = self.model_spec.active_parameters
        return options | {"dp": self.dp, "world_size": self.world_size, "parameters": self.model_spec.parameters}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Job":
        """A job that was already resolved. Options added since it was saved take their defaults."""
        known: dict[str, Any] = {name: saved[name] for name in OPTIONS if name in saved}
        known.update({name: tuple(value) for name, value in known.items() if isinstance(value, list)})
        return cls(**known)


OPTIONS: dict[str, Option] = {declared.name: declared.metadata["option"] for declared in fields(Job)}
GROUPS = tuple(dict.fromkeys(option.group for option in OPTIONS.values()))
MODEL_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.group == "model")
# What a job works out once, with the options that it depends on.
_CACHED_FROM = {
    "model_spec": frozenset(MODEL_OPTIONS),
    "layout": frozenset(name for name, option in OPTIONS.items() if option.section == "Layout"),
}
# gptlaunch fills these in itself.
_OPTIONAL_TABLES = (
    "stated_in_config",
    "accelerate_keys",
    "left_to_script",
    "template_texts",
    "probe",
    "lost_hosts",
    "before_loss",
)
NOT_FROM_USERS = ("deepspeed_keys", *_OPTIONAL_TABLES)
_STORED_ONLY_IF_SET = (
    *(*_OPTIONAL_TABLES, "accelerate_config", "integrations", "templates", "min_nodes", "image", "container", "mount"),
    *("cpus", "memory", "srun", "namespace", "volume", "queue", "resource", "secret"),
    *("tokens", "epochs", "cooldown_steps", "val_data", "token_dtype", "profile"),
    *("cp", "ep", "experts", "top_k", "expert_ffn", "norm_top_k", "router_loss"),
)
# The ways to say how long a job is.
LENGTHS = ("steps", "tokens", "epochs")
# `args` follows `--` on the command line.
WITHOUT_FLAG = ("args", *NOT_FROM_USERS)
# What `to_json` adds to the options.
COMPUTED = ("dp", "world_size", "parameters", "active_parameters")
