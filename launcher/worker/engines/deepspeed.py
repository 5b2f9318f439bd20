"""Trains with DeepSpeed's ZeRO engine or its pipeline engine."""

import math
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.pipe.module import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from torch import Tensor, nn

from launcher.compat.deepspeed.optimizer import can_save_state, is_plain_adam
from launcher.job.spec import Job
from launcher.worker.engines import deepspeed_fixes as fixes
from launcher.worker.engines.base import DTYPES, Engine, LossScale
from launcher.worker.engines.deepspeed_experts import declare_experts
from launcher.worker.engines.deepspeed_masters import by_deepspeeds_own_map, masters_of
from launcher.worker.engines.deepspeed_reduction import EarlyReduction
from launcher.worker.optim.adam import adamw_over, decay_groups
from launcher.worker.ranks import Ranks
from launcher.worker.slabs import Slab
from launcher.worker.wide_sums import sum_in_fp32


def make_engine(job: Job, config: dict[str, Any], ranks: Ranks) -> Engine:
    if job.device != "cuda":
        from launcher.worker.engines.deepspeed_cpu import adapt_to_cpu

        adapt_to_cpu()
    if config["optimizer"]["type"] != "Muon":
        fixes.skip_compiler_start()
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend())
    return DeepSpeedPipeline(job, config, ranks) if job.pp > 1 else DeepSpeed(job, config, ranks)


class DeepSpeed(Engine):
    averages_experts_apart = False

    def __init__(self, job: Job, config: dict[str, Any], ranks: Ranks) -> None:
        super().__init__(job, config, ranks)
        topology = PipeModelDataParallelTopology(num_pp=job.pp, num_mp=job.mp, num_dp=job.layout.data_ranks)
        model, grid = self._build(topology)
        named = self.named_parameters()
        for name, parameter in named.items():
            # DeepSpeed reads these marks to count each value once in the gradient norm.
            vars(parameter)["tensor_model_parallel"] = job.mp > 1 and job.model_spec.tensors[name].is_split
            vars(parameter)["ds_pipe_replicated"] = ranks.is_tied_copy(name)
        # DeepSpeed's throughput timer waits for the GPU twice in each micro-batch.
        config = {"timers": {"throughput": {"enabled": False}}, **config}
        self.without_zero = fixes.WithoutZero(ranks) if fixes.runs_without_zero(job) else None
        if self.without_zero:
            config = {**config, "gradient_clipping": 0.0}
        if job.zero == 0 and job.widens_gradients:
            # DeepSpeed has no wrapper for this case. It still sends the sums in the type that the config names.
            config = {**config, "data_types": {"grad_accum_dtype": job.precision}}
            sum_in_fp32(named.values(), job.accum)
        self.is_adam = is_plain_adam(config["optimizer"])
        if not self.is_adam and can_save_state(config["optimizer"]):
            self.other_optimizer = config["optimizer"]["type"]
        self._earlier_updates = 0
        expert_keys = {}
        if expert_group := self.factory.experts.group:
            expert_keys = declare_experts(model, self.expert_parameters(), ranks, expert_group)
        # DeepSpeed itself builds any optimizer other than plain Adam that a user's config names.
        groups = decay_groups(job, named, expert_keys, partial(fixes.groups_on_every_stage, ranks))
        ours: dict[str, Any] = {"model_parameters": groups}
        if self.is_adam:
            ours = {"optimizer": adamw_over(job, groups)}
        self.engine = deepspeed.initialize(model=model, config=config, mpu=grid, **ours)[0]
        # ZeRO makes itself a new Adagrad, so the engine's `basic_optimizer` is not always the one that steps.
        self.optimizer = getattr(self.engine.optimizer, "optimizer", self.engine.optimizer)
        self.masters = masters_of(self.engine.optimizer, named, ranks.data_rank)
        reduces_late = isinstance(self.engine.optimizer, BF16_Optimizer) and job.pp == 1
        self.reduction = EarlyReduction(self.engine) if reduces_late else None
        if self.without_zero:
            self.layout = job.layout.sharded_over(1)
            if job.precision != "fp32":
                fixes.forget_hidden_step(self.optimizer)
            self.without_zero.attach(self.optimizer, self.slabs())
        elif job.optimizer == "adamw8bit" and job.mp > 1:
            fixes.keep_tensor_ranks_copies_equal(self.optimizer, self.slabs(), ranks)

    def _build(self, topology: Any) -> tuple[nn.Module, Any]:
        grid = PipelineParallelGrid(topology)
        if self.job.zero < 3:
            self.build_chunks_on_device()
            return self.chunks[0], grid
        with deepspeed.zero.Init(
            data_parallel_group=grid.get_data_parallel_group(),
            config_dict_or_path=self.config,
            dtype=DTYPES[self.job.precision],
            mpu=grid,
        ):
            self.build_chunks()
        # ZeRO 3 frees a block's parameters, which torch's other way of recomputing takes for a changed shape.
        self.chunks[0].reentrant_recompute = True
        return self.chunks[0], grid

    def set_learning_rate(self, step: int) -> float:
        if self.engine.lr_scheduler is None:
            return super().set_learning_rate(step)
        # The scheduler of a user's config steps itself.
        return float(self.optimizer.param_groups[0]["lr"])

    def updates_made(self) -> int:
        return int(self._earlier_updates + self.engine.global_steps - self.engine.skipped_steps)

    def continue_schedule(self, updates: int) -> None:
        self._earlier_updates = updates
        if self.engine.lr_scheduler is not None and updates:
            self.engine.lr_scheduler.step(updates - 1)

    def _scaled(self, loss: Tensor) -> Tensor:
        if self.without_zero and self.job.precision == "fp16":
            return fixes.scale_loss(loss, self.loss_scale().scale)
        return loss

    def train(self, batch: Tensor) -> tuple[Tensor, Tensor | float]:
        loss = self._train(batch)
        if getattr(self.engine.optimizer, "overflow", False):
            return loss, math.inf
        if self.without_zero:
            return loss, self.without_zero.norm
        return loss, self.engine.get_global_grad_norm()

    def _train(self, batch: Tensor) -> Tensor:
        losses = []
        for tokens in batch:
            loss = self._scaled(self.micro_loss(self.engine, tokens))
            self.engine.backward(loss)
            if self.reduction:
                self.reduction.after_backward()
            self.engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def evaluate(self, batch: Tensor) -> Tensor:
        return self.mean_loss(self.engine, batch)

    def slabs(self) -> list[Slab]:
        return self.masters.slabs

    def mislabelled_slabs(self) -> list[Slab]:
        return by_deepspeeds_own_map([slab.owner for slab in self.slabs()], self.named_parameters())

    def publish_weights(self) -> None:
        self.masters.publish()

    def parameters_held(self) -> int:
        return sum(getattr(parameter, "ds_tensor", parameter).numel() for parameter in self.named_parameters().values())

    def _scaler(self) -> Any:
        wrapper = self.engine.optimizer
        return wrapper.loss_scale_config if self.without_zero else wrapper.loss_scaler

    def loss_scale(self) -> LossScale:
        scaler = self._scaler()
        is_dynamic = getattr(scaler, "last_overflow_iter", None) is not None
        steady_steps = scaler.cur_iter - scaler.last_overflow_iter - 1 if is_dynamic else 0
        return LossScale(float(scaler.cur_scale), steady_steps)

    def set_loss_scale(self, saved: LossScale) -> None:
        scaler = self._scaler()
        if self.engine.dynamic_loss_scale():
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = saved.scale, saved.steady_steps, -1


class DeepSpeedPipeline(DeepSpeed):
    def _build(self, topology: Any) -> tuple[nn.Module, Any]:
        self.build_chunks_on_device()
        # Each stage is one "layer", so that our split of the blocks holds on every backend.
        layers = [LayerSpec(nn.Module) for _ in range(self.job.pp)]
        if tied := self.job.model_spec.tied_tensor:
            for end in (0, -1):
                layers[end] = TiedLayerSpec("embedding", nn.Module, tied_weight_attr=tied)
        layers[self.ranks.stage].build = lambda: self.chunks[0]
        return PipelineModule(layers, topology=topology, loss_fn=self._loss, partition_method="uniform"), None

    def __init__(self, job: Job, config: dict[str, Any], ranks: Ranks) -> None:
        super().__init__(job, config, ranks)
        fixes.reduce_tied_wide_gradients(self.engine)
        fixes.reduce_tied_gradients_last(self.engine)

    def _loss(self, loss: Tensor, targets: Tensor) -> Tensor:
        return self._scaled(loss)

    def _train(self, batch: Tensor) -> Tensor:
        self.queue_targets(batch)
        loss: Tensor = self.engine.train_batch((tokens[:, :-1], tokens[:, 1:]) for tokens in batch)
        return loss

    def evaluate(self, batch: Tensor) -> Tensor:
        self.queue_targets(batch)
        loss: Tensor = self.engine.eval_batch((tokens[:, :-1], tokens[:, 1:]) for tokens in batch)
        return loss
