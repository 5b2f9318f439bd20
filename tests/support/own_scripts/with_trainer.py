import os

import knobs
import torch
import transformers
from knobs import KNOBS
from transformers.trainer_utils import get_last_checkpoint


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(KNOBS["stream"], generator=torch.Generator().manual_seed(self.epoch))
        return ({"input_ids": row, "labels": row} for row in knobs.rows(KNOBS["stream"])[order])


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        if not model.training:
            knobs.evaluate_slowly()
            return super().compute_loss(model, inputs, return_outputs)
        knobs.note_samples(inputs["input_ids"])
        knobs.stop_at(self.state.global_step + 1)
        return knobs.spoiled(super().compute_loss(model, inputs), self.state.global_step + 1)


parser = transformers.HfArgumentParser(transformers.TrainingArguments)
usual = {
    "max_steps": knobs.STEPS,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 1,
    "seed": knobs.SEED,
}
usual |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "output_dir": str(knobs.RUN / "model")}
parser.set_defaults(**usual | {"disable_tqdm": True, "report_to": "none"} | KNOBS.get("arguments", {}))
(arguments,) = parser.parse_args_into_dataclasses()
samples = [{"input_ids": row, "labels": row} for row in knobs.rows(KNOBS.get("rows", 20))]
trainer = Trainer(
    knobs.Model(),
    arguments,
    train_dataset=Stream() if "stream" in KNOBS else samples,
    eval_dataset=samples[: KNOBS.get("eval_rows", 2)],
)
looks = KNOBS.get("finds_checkpoint") and os.path.isdir(arguments.output_dir)
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir) if looks else None)
trainer.save_model()
