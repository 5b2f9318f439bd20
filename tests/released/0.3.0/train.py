import os
import signal

import torch
import transformers as t


class StopsAtStep2(t.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1 and os.environ.get("STOPS"):
            os.kill(os.getpid(), signal.SIGTERM)


(arguments,) = t.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses()
t.set_seed(0)
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (64, 8))]
t.Trainer(model, arguments, train_dataset=rows, callbacks=[StopsAtStep2()]).train()
