"""Trains each named model type of transformers, at the size of its default config, and ends with those that failed."""

import gc
import sys
import traceback

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

LENGTH = 256
# These types' default configs are incomplete.
COMPLETIONS = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "llama4_text": {"num_hidden_layers": 4},
    "deepseek_v3": {"num_hidden_layers": 5},
    "gemma2": {"attn_logit_softcapping": None},
    "t5": {"decoder_start_token_id": 0},
}


def model_and_row(kind):
    config = hf.AutoConfig.for_model(kind, **COMPLETIONS.get(kind, {}))
    ids = torch.arange(LENGTH) + 10
    row = {"input_ids": ids, "labels": ids}
    if kind == "llava":
        ids = torch.cat([torch.full((576,), config.image_token_id - 1), ids])
        config.image_token_id -= 1
        row = {"input_ids": ids, "labels": ids, "pixel_values": torch.rand(3, 336, 336)}
        return hf.AutoModelForImageTextToText, config, row
    if kind == "gemma3":
        config.vision_config.image_size, config.vision_config.patch_size, config.image_token_id = 896, 14, 5
        ids = torch.cat([torch.full((config.mm_tokens_per_image,), 5), ids])
        row = {"input_ids": ids, "labels": ids, "pixel_values": torch.rand(3, 896, 896)}
        return hf.AutoModelForImageTextToText, config, row | {"token_type_ids": (ids == 5).long()}
    if kind == "whisper":
        row = {"input_features": torch.rand(80, 3000), "labels": ids}
        return hf.AutoModelForSpeechSeq2Seq, config, row
    if kind in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return hf.AutoModelForImageClassification, config, {"pixel_values": torch.rand(3, 224, 224), "labels": 1}
    if kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return hf.AutoModelForSeq2SeqLM, config, row
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return hf.AutoModelForMaskedLM, config, row
    return hf.AutoModelForCausalLM, config, row


def train(kind):
    auto, config, row = model_and_row(kind)
    model = auto.from_config(config, dtype=torch.bfloat16)
    if "pixel_values" in row or "input_features" in row:
        row = {name: part.bfloat16() if name.endswith(("values", "features")) else part for name, part in row.items()}
    training = hf.TrainingArguments("out", per_device_train_batch_size=2, save_strategy="no", disable_tqdm=True)
    trainer = hf.Trainer(model, training, train_dataset=[row] * 8)
    assert trainer.train().global_step == 2


failed = {}
for kind in sys.argv[1:]:
    try:
        train(kind)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in place if "/transformers/" in frame.filename] or place
        failed[kind] = f"{error!r:.200} at {place[-1].filename.rpartition('/')[2]}:{place[-1].lineno}"
    gc.collect()
sys.exit(str(failed) if failed else 0)
