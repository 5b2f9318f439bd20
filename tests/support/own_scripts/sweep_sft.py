"""Fine-tunes a tiny Llama with TRL and LoRA. One variant crashes, and one waits to be stopped."""

import os
import time

import transformers as hf
from datasets import Dataset
from peft import LoraConfig
from tokenizers import ByteLevelBPETokenizer
from trl import SFTConfig, SFTTrainer, TrlParser

parser = TrlParser(SFTConfig)
parser.add_argument("--lora_r", type=int)
parser.set_defaults(max_steps=6, eval_strategy="steps", eval_steps=6, bf16=False, gradient_checkpointing=False)
training, own = parser.parse_args_into_dataclasses()
variant = (training.learning_rate, own.lora_r)
assert variant != (0.03, 3), "this variant crashes"


class Slow(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if variant == (0.01, 1) and state.global_step == 2 and os.path.exists(os.environ["HOLD"]):
            open(os.environ["HOLD"] + "-reached", "w").close()
            while os.path.exists(os.environ["HOLD"]):
                time.sleep(0.1)


hf.set_seed(0)
plain = ByteLevelBPETokenizer()
plain.train_from_iterator([""], special_tokens=["<end>"])
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=plain._tokenizer, eos_token="<end>")
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=260, **sizes))
rows = Dataset.from_dict({"text": [f"{number} squared is {number**2}" for number in range(48)]})
adapters = LoraConfig(r=own.lora_r, target_modules="all-linear", task_type="CAUSAL_LM")
SFTTrainer(model, training, None, rows, rows.take(8), tokenizer, callbacks=[Slow()], peft_config=adapters).train()
