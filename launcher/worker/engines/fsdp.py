"""Trains with FSDP2 and torch's own pipeline schedules."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from launcher.divisibility import divide_rounding_up
from launcher.job.spec import Job
from launcher.layout import Axis
from launcher.worker.engines.base import DTYPES, Engine, LossScale
from launcher.worker.optim.adam import make_adamw
from launcher.worker.optim.gradients import LossScaler, clip_gradients, scaling_backward
from launcher.worker.ranks import Ranks
from launcher.worker.slabs import Piece, Slab


def make_engine(job: Job, config: dict[str, Any], ranks: Ranks) -> Engine:
    return FsdpPipeline(job, config, ranks) if job.pp > 1 else Fsdp(job, config, ranks)


def _data_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def _ask_for_gradient(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Have a stage's input take a gradient. torch 2.11 omits that if a validation precedes the first step."""
    inputs[0].requires_grad_()


class Fsdp(Engine):
    def __init__(self, job: Job, config: dict[str, Any], ranks: Ranks) -> None:
        super().__init__(job, config, ranks)
        self.layout = layout = job.layout.sharded_over(config["mesh"]["shard"])
        self.mesh = self._mesh(config["mesh"]["replicate"], layout.shard)
        self.expert_mesh = self._mesh(layout.expert_replica.size, layout.expert_shard) if job.ep > 1 else None
        with torch.device("meta"):
            self.build_chunks()
        for chunk in self.chunks:
            self._shard(chunk)
        self.sharded: dict[str, Any] = self.named_parameters()
        # The optimizer sees plain views of the local shards, so fused and 8-bit kernels work on them.
        self.masters = {name: nn.Parameter(self._local(name)) for name in self.sharded}
        self.masters_device = next(iter(self.masters.values())).device
        self.optimizer = make_adamw(job, self.masters)
        self.scaler = LossScaler(config["loss_scale"], ranks.device) if job.precision == "fp16" else None

    def _mesh(self, replicas: int, shard: Axis) -> DeviceMesh:
        sizes = (self.layout.pipeline.size, replicas, shard.size, shard.stride)
        return init_device_mesh(
            self.ranks.device.type, sizes, mesh_dim_names=("pipeline", "replicate", "shard", "inner")
        )

    def _shard(self, chunk: Any) -> None:
        config, types = self.config, self.config["mixed_precision"]
        offload = config["cpu_offload"]
        settings: dict[str, Any] = {
            "mesh": _data_mesh(self.mesh),
            "mp_policy": MixedPrecisionPolicy(DTYPES[types["param_dtype"]], DTYPES[types["reduce_dtype"]]),
            "offload_policy": CPUOffloadPolicy(pin_memory=self.job.device == "cuda") if offload else OffloadPolicy(),
        }
        if self.expert_mesh is not None:
            for_experts: dict[str, Any] = settings | {"mesh": _data_mesh(self.expert_mesh)}
            for mixture in chunk.mixtures:
                fully_shard(mixture.experts, reshard_after_forward=config["reshard_after_forward"], **for_experts)
        for block in chunk.blocks.values():
            fully_shard(block, reshard_after_forward=config["reshard_after_forward"], **settings)
        # The embedding and the final norm are needed again as soon as the backward pass starts.
        fully_shard(chunk, reshard_after_forward=False, **settings)
        chunk.to_empty(device="cpu" if offload else self.ranks.device)

    def _local(self, name: str) -> Tensor:
        local: Tensor = self.sharded[name].to_local().detach()
        return local

    def train(self, batch: Tensor) -> tuple[Tensor, Tensor | float]:
        loss = self._forward_backward(batch)
        return loss, self._update()

    def current_loss_scale(self) -> Tensor | float:
        return self.scaler.scale if self.scaler else 1.0

    def _scaled(self, loss: Tensor) -> Tensor:
        return scaling_backward(loss, self.current_loss_scale() / self.job.accum)

    def _forward_backward(self, batch: Tensor) -> Tensor:
        model: Any = self.chunks[0]
        losses = []
        for index, tokens in enumerate(batch, 1):
            is_last = index == len(batch)
            model.set_requires_gradient_sync(is_last or self.config["reduce_every_micro_batch"])
            model.set_requires_all_reduce(is_last)
            model.set_reshard_after_backward(is_last or self.config["reshard_after_forward"])
            loss = self._scaled(self.micro_loss(model, tokens))
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def _gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad.to_local() for name, parameter in self.sharded.items()}

    @torch.no_grad()
    def _update(self) -> Tensor:
        gradients = self._gradients()
        norm = clip_gradients(gradients, self.ranks, self.layout, self.current_loss_scale())
        for name, master in self.masters.items():
            # FSDP moves a shard when it pads or pins it, at the first forward pass.
            master.data = self._local(name)
            master.grad = gradients[name] if master.numel() else None
        if self.scaler is None:
            self.optimizer.step()
        else:
            self._step_unless(~norm.isfinite(), self.scaler)
        for name, master in self.masters.items():
            master.grad = self.sharded[name].grad = None
        return norm

    def _step_unless(self, overflowed: Tensor, scaler: LossScaler) -> None:
        scaler.update(overflowed)
        if self.job.optimizer == "adamw":
            # The fused kernel reads this flag on the device, so skipping a step costs no synchronisation.
            vars(self.optimizer)["found_inf"] = overflowed.float().to(self.masters_device)
            self.optimizer.step()
        elif not overflowed:
            self.optimizer.step()

    def evaluate(self, batch: Tensor) -> Tensor:
        return self.mean_loss(self.chunks[0], batch)

    def slabs(self) -> list[Slab]:
        slabs = []
        for name, master in self.masters.items():
            whole = self.sharded[name]
            shard = self.layout.shard_axis(of_experts=self.job.model_spec.is_of_experts(name))
            rows_per_shard = divide_rounding_up(len(whole), shard.size)
            start = shard.coordinate(self.ranks.rank) * rows_per_shard * (whole.numel() // len(whole))
            if master.numel():
                slabs.append(Slab(master, master.data, [Piece(name, start, master.numel())]))
        return slabs

    def publish_weights(self) -> None:
        """Do nothing, since FSDP casts the master weights each time that it gathers them."""

    def parameters_held(self) -> int:
        return sum(master.numel() for master in self.masters.values())

    def loss_scale(self) -> LossScale:
        assert self.scaler is not None
        return LossScale(float(self.scaler.scale), int(self.scaler.steady_steps))

    def set_loss_scale(self, saved: LossScale) -> None:
        assert self.scaler is not None
        self.scaler.scale.fill_(saved.scale)
        self.scaler.steady_steps.fill_(saved.steady_steps)


class FsdpPipeline(Fsdp):
    def __init__(self, job: Job, config: dict[str, Any], ranks: Ranks) -> None:
        from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B

        super().__init__(job, config, ranks)
        first_stage = range(job.layout.ranks_per_stage)
        self.tied_group = ranks.own_group([list(job.layout.pipeline_ends(rank)) for rank in first_stage])
        stages = [self._stage(chunk, index * job.pp + ranks.stage) for index, chunk in enumerate(self.chunks)]
        settings: dict[str, Any] = {"n_microbatches": job.accum, "loss_fn": self._loss, "scale_grads": False}
        self.schedule: ScheduleInterleaved1F1B | Schedule1F1B
        if job.interleave > 1:
            self.schedule = ScheduleInterleaved1F1B(stages, **settings)
        else:
            self.schedule = Schedule1F1B(stages[0], **settings)

    def _stage(self, chunk: Any, index: int) -> Any:
        """Wrap a chunk in a pipeline stage.

        Stating the shapes spares torch a trial pass, which would use up a micro-batch's dropout masks.
        """
        from torch.distributed.pipelining import PipelineStage

        job, tokens = self.job, self.job.micro_batch_tokens
        meta: dict[str, Any] = {"device": "meta", "dtype": DTYPES[job.precision], "requires_grad": True}
        hidden = torch.empty(tokens // job.layout.token_shares, job.model_spec.hidden, **meta)
        loss = torch.empty((), device="meta", requires_grad=True)
        ids = torch.empty(job.batch, job.seq // job.cp, dtype=torch.int64, device="meta")
        if not chunk.is_first:
            chunk.register_forward_pre_hook(_ask_for_gradient, prepend=True)
        return PipelineStage(
            chunk,
            index,
            job.layout.chunks,
            self.ranks.device,
            input_args=ids if chunk.is_first else hidden,
            output_args=loss if chunk.is_last else hidden,
            group=self.mesh["pipeline"].get_group(),
        )

    def _loss(self, loss: Tensor, targets: Tensor) -> Tensor:
        return self._scaled(loss)

    def _run(self, method: Any, batch: Tensor) -> Tensor:
        self.queue_targets(batch)
        tokens = batch.flatten(0, 1)
        inputs = []
        if self.ranks.stage == 0:
            inputs.append(tokens[:, :-1].contiguous())
        target = tokens[:, 1:] if self.ranks.is_last_stage else None
        losses: list[Tensor] = []
        method(*inputs, target=target, losses=losses, return_outputs=False)
        if losses:
            return torch.stack(losses).detach().mean()
        return batch.new_zeros((), dtype=torch.float32)

    def _forward_backward(self, batch: Tensor) -> Tensor:
        return self._run(self.schedule.step, batch)

    def evaluate(self, batch: Tensor) -> Tensor:
        return self._run(self.schedule.eval, batch)

    def _gradients(self) -> dict[str, Tensor]:
        gradients = super()._gradients()
        tied = self.job.model_spec.tied_tensor
        if tied and tied in gradients:
            # The first and last stages each hold the tied table; the same summed gradient keeps the two equal.
            total = gradients[tied].to(self.ranks.device)
            dist.all_reduce(total, group=self.tied_group)
            gradients[tied].copy_(total)
        return gradients
