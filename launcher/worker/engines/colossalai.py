"""Trains with ColossalAI through its Booster: the hybrid plugins, low-level ZeRO and Gemini."""

import contextlib
import math
from typing import Any

import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, HybridParallelPlugin, LowLevelZeroPlugin, MoeHybridParallelPlugin
from colossalai.shardformer.policies.base_policy import Policy
from colossalai.tensor.moe_tensor.api import set_moe_tensor_ep_group
from torch import Tensor, nn

from launcher.job.spec import Job
from launcher.worker.engines import colossalai_fixes as fixes
from launcher.worker.engines import colossalai_wide as wide
from launcher.worker.engines.base import DTYPES, Engine, LossScale
from launcher.worker.optim.adam import make_adamw
from launcher.worker.ranks import Ranks
from launcher.worker.slabs import Piece, Slab
from launcher.worker.wide_sums import sum_in_fp32


def make_engine(job: Job, config: dict[str, Any], ranks: Ranks) -> Engine:
    if job.device != "cuda":
        from launcher.worker.engines.colossalai_cpu import adapt_to_cpu

        adapt_to_cpu()
    if config["plugin"] == "gemini":
        return Gemini(job, config, ranks)
    if job.pp > 1:
        return ColossalPipeline(job, config, ranks)
    return Colossal(job, config, ranks)


class _PresplitPolicy(Policy):  # type: ignore[misc]
    """Tells the sharder to replace and release nothing, since each rank builds only its own shards and stages."""

    def __init__(self, tied: list[dict[int, Any]]) -> None:
        super().__init__()
        self._tied = tied

    def config_sanity_check(self) -> None:
        pass

    def preprocess(self) -> Any:
        return self.model

    def postprocess(self) -> Any:
        return self.model

    def module_policy(self) -> dict[Any, Any]:
        return {}

    def get_held_layers(self) -> list[nn.Module]:
        return [self.model]

    def get_shared_params(self) -> list[dict[int, Any]]:
        return self._tied


class Colossal(Engine):
    def __init__(self, job: Job, config: dict[str, Any], ranks: Ranks) -> None:
        super().__init__(job, config, ranks)
        model = self._build()
        self.named = self.named_parameters()
        for name, parameter in self.named.items():
            if job.mp > 1 and job.model_spec.tensors[name].is_split:
                # ColossalAI tells a tensor shard from a copy by this attribute, to count each once in the norm.
                vars(parameter)["dist_layout"] = None
        if job.ep > 1:
            for parameter in self.expert_parameters():
                set_moe_tensor_ep_group(parameter, self.factory.experts.group)
        self.optimizer = self._make_optimizer()
        # ColossalAI reports the gradient norm only while it clips.
        arguments = {**config["plugin_args"], "max_norm": job.clip or math.inf}
        if job.widens_gradients and job.zero < 2:
            sum_in_fp32(self.named.values(), job.accum)
        if job.widens_gradients and job.zero in (1, 2):
            arguments["communication_dtype"] = torch.float32
        self.booster = Booster(plugin=self._plugin(arguments))
        self.model, self.wrapper, *_ = self.booster.boost(model, self.optimizer)
        if job.widens_gradients and job.zero == 0:
            wide.reduce_ddp_in_fp32(self.model)
        if job.widens_gradients and job.zero == 2:
            wide.keep_shards_in_fp32(self.wrapper)
        if job.zero and job.layout.data_ranks == 1:
            fixes.silence_needless_ddp(self.model)
        if job.zero == 0:
            self.layout = job.layout.sharded_over(1)
        # ZeRO reduces during the backward pass only if it has gradient hooks and no pipeline.
        if getattr(self.wrapper, "grad_handles", None) and job.pp == 1:
            fixes.reduce_vectors_last(self.wrapper)
        if job.ep > 1:
            fixes.count_all_experts_in_norm(self.wrapper, self.booster.plugin)

    def _build(self) -> nn.Module:
        self.build_chunks_on_device()
        return self.chunks[0]

    def _make_optimizer(self) -> torch.optim.Optimizer:
        return make_adamw(self.job, self.named)

    def _plugin(self, arguments: dict[str, Any]) -> Any:
        if self.config["plugin"] == "low_level_zero":
            return LowLevelZeroPlugin(**arguments)
        tied = []
        if self.job.pp > 1 and (name := self.job.model_spec.tied_tensor):
            tied.append(dict.fromkeys((0, self.job.pp - 1), self.named.get(name)))
        plugin = MoeHybridParallelPlugin if self.config["plugin"] == "moe_hybrid" else HybridParallelPlugin
        return plugin(custom_policy=_PresplitPolicy(tied), **arguments)

    def train(self, batch: Tensor) -> tuple[Tensor, Tensor | float]:
        loss = self._forward_backward(batch)
        scale = self.current_loss_scale()
        # A step that overflows leaves this as it is. Otherwise it becomes the norm of the scaled gradients.
        self.wrapper._current_grad_norm = math.inf
        self.wrapper.step()
        self.wrapper.zero_grad()
        return loss, self.wrapper.get_grad_norm() / scale

    def _forward_backward(self, batch: Tensor) -> Tensor:
        losses = []
        for index, tokens in enumerate(batch, 1):
            can_wait = index < len(batch) and self.job.zero < 2
            with self.booster.no_sync(self.model, self.wrapper) if can_wait else contextlib.nullcontext():
                loss = self.micro_loss(self.model, tokens)
                self.booster.backward(loss / len(batch), self.wrapper)
            self._after_backward(is_last=index == len(batch))
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def _after_backward(self, *, is_last: bool) -> None:
        pass

    def evaluate(self, batch: Tensor) -> Tensor:
        return self.mean_loss(self.model, batch)

    def _master(self, parameter: Tensor) -> Tensor:
        master: Tensor = (self.wrapper.get_working_to_master_map() or {}).get(id(parameter), parameter)
        return master

    def slabs(self) -> list[Slab]:
        slabs = []
        for name, parameter in self.named.items():
            master = self._master(parameter)
            start = self.ranks.data_rank_for(name) * master.numel() if self.job.zero else 0
            length = min(master.numel(), parameter.numel() - start)
            pieces = []
            if length > 0:
                pieces.append(Piece(name, start, length))
            slabs.append(Slab(master, master.data, pieces))
        return slabs

    def publish_weights(self) -> None:
        for parameter in self.named.values():
            values = self._master(parameter).data.to(parameter)
            if self.job.zero:
                padded = self.wrapper._working_param_to_padded_working_param[parameter]
                dist.all_gather_into_tensor(padded, values, group=self.wrapper.param_to_pg[parameter])
            else:
                parameter.data.copy_(values)

    def _scaler(self) -> Any:
        names = ("mixed_precision", "mixed_precision_mixin", "mix_precision_mixin")
        return next(getattr(self.wrapper, name) for name in names if hasattr(self.wrapper, name)).grad_scaler

    def current_loss_scale(self) -> Tensor | float:
        # Return a copy, which the next update leaves alone. Reading the number would wait for the GPU.
        return self._scaler().scale.squeeze().clone() if self.job.precision == "fp16" else 1.0

    def loss_scale(self) -> LossScale:
        return LossScale(float(self._scaler().scale), self._scaler()._growth_step)

    def set_loss_scale(self, saved: LossScale) -> None:
        scaler = self._scaler()
        scaler.scale.fill_(saved.scale)
        scaler._growth_step = saved.steady_steps % scaler._growth_interval


class _Stage(nn.Module):
    """Wraps this rank's chunks in the calling convention of ColossalAI's schedules."""

    def __init__(self, chunks: list[Any]) -> None:
        super().__init__()
        self.chunks = nn.ModuleList(chunks)

    def forward(self, tokens: Tensor, hidden: Tensor | None = None, stage_index: int = 0) -> dict[str, Tensor]:
        return {"hidden": self.chunks[stage_index](tokens[:, :-1] if hidden is None else hidden)}


class ColossalPipeline(Colossal):
    def _build(self) -> nn.Module:
        self.build_chunks_on_device()
        return _Stage(self.chunks)

    def _plugin(self, arguments: dict[str, Any]) -> Any:
        plugin = super()._plugin({**arguments, "num_microbatches": self.job.accum})
        # The interleaved schedule hands the model these, to say which chunk is due.
        plugin.stage_manager.stage_indices = list(range(self.job.interleave))
        return plugin

    def _loss(self, output: dict[str, Tensor], micro_batch: dict[str, Tensor]) -> Tensor:
        return output["hidden"]

    def _forward_backward(self, batch: Tensor) -> Tensor:
        self.queue_targets(batch)
        batches = iter([{"tokens": batch.flatten(0, 1)}])
        return self._loss_of(self.booster.execute_pipeline(batches, self.model, self._loss, self.wrapper))

    def evaluate(self, batch: Tensor) -> Tensor:
        self.queue_targets(batch)
        # `execute_pipeline` would go on to reduce gradients that do not exist.
        batches, schedule = iter([{"tokens": batch.flatten(0, 1)}]), self.booster.plugin.scheduler
        return self._loss_of(schedule.forward_backward_step(self.model, batches, self._loss, return_loss=True))

    def _loss_of(self, result: dict[str, Any]) -> Tensor:
        loss: Tensor = torch.zeros((), device=self.ranks.device) if result["loss"] is None else result["loss"]
        return loss


class Gemini(Colossal):
    def __init__(self, job: Job, config: dict[str, Any], ranks: Ranks) -> None:
        super().__init__(job, config, ranks)
        self._sums = wide.GeminiSums(self.wrapper) if job.widens_gradients else None

    def _after_backward(self, *, is_last: bool) -> None:
        if self._sums and self.job.accum > 1:
            self._sums.take()
            if is_last:
                self._sums.give_back()

    def _build(self) -> nn.Module:
        with torch.device("meta"):
            self.build_chunks()
        # Gemini copies one parameter at a time into its shards. Until then, each is one zero, repeated.
        for module in self.chunks[0].modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                blank = torch.zeros((), dtype=DTYPES[self.job.precision]).expand(parameter.shape)
                module.register_parameter(name, nn.Parameter(blank))
        self.chunks[0].reentrant_recompute = True
        return self.chunks[0]

    def _make_optimizer(self) -> torch.optim.Optimizer:
        return make_adamw(self.job, self.named, fixes.gemini_adamw())

    def _plugin(self, arguments: dict[str, Any]) -> Any:
        return GeminiPlugin(**{**arguments, "enable_gradient_accumulation": self.job.accum > 1})

    def train(self, batch: Tensor) -> tuple[Tensor, Tensor | float]:
        result = super().train(batch)
        fixes.forget_accumulated_gradients(self.wrapper)
        return result

    def evaluate(self, batch: Tensor) -> Tensor:
        with fixes.allowing_early_validation(self.wrapper.gemini_manager):
            return super().evaluate(batch)

    def slabs(self) -> list[Slab]:
        wrapper, slabs = self.wrapper, []
        names = {id(parameter): name for name, parameter in self.named.items()}
        for index, owner in wrapper.id_to_fake_params.items():
            parameter, chunk = wrapper.id_to_real_params[index], wrapper.param_to_chunk16[owner]
            begin, end = map(int, wrapper.param_to_range[owner])
            start = int(chunk.shard_begin + begin - chunk.tensors_info[parameter].offset)
            slabs.append(
                Slab(owner, chunk.paired_chunk.payload[begin:end], [Piece(names[id(parameter)], start, end - begin)])
            )
        return slabs

    def publish_weights(self) -> None:
        for chunk in self.wrapper.chunk16_set:
            for shard in (chunk.cuda_shard, chunk.cpu_shard):
                if shard is not None:
                    shard.copy_(chunk.paired_chunk.payload)

    def parameters_held(self) -> int:
        return sum(slab.values.numel() for slab in self.slabs())
