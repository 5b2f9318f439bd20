"""Tiny random models of each type that `llama` covers, built by transformers, and ours beside them."""

import torch
import transformers

from launcher.data.samples import Samples
from launcher.job.spec import Job
from launcher.store.huggingface.hub import OFFLINE
from launcher.store.huggingface.model_folder import read_model
from launcher.worker.checkpointing.start_weights import checkpoint_values
from launcher.worker.probes.reference import whole_model
from tests.support.training import job_of

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 70,
    "vocab_size": 259,
    "max_position_embeddings": 256,
}
# Its plain loop over the experts shares nothing with our grouped products, and takes any width.
EAGER = {"experts_implementation": "eager"}
ORIGINAL = "original_max_position_embeddings"
# With so few original positions, each scaling leaves some pairs alone, slows some wholly, and blends the rest.
VARIETIES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6, "rms_norm_eps": 1e-2}),
    "llama3": (
        "llama",
        {
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                ORIGINAL: 64,
            },
        },
    ),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 100.0}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral-v3": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 3}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
    "qwen3": ("qwen3", {"head_dim": 10}),
    "yarn": ("qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}}),
    "yarn-tuned": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8.0, "attention_factor": 1.5}},
    ),
}


_QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 10}
MIXTURE_VARIETIES = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}),
    "mixtral-top-1": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-raw": ("qwen3_moe", _QWEN3_MOE | {"use_sliding_window": True, "sliding_window": 5}),
}


def tiny_model(variety):
    model_type, settings = (VARIETIES | MIXTURE_VARIETIES)[variety]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **(SIZES | settings)), **EAGER
    )
    for parameter in model.parameters():
        # Biases and norms too, so that none can be misplaced unnoticed.
        parameter.data.normal_(1 if parameter.dim() == 1 else 0, 0.2)
    return model.eval()


def job_for(folder, **settings):
    return Job(**read_model(str(folder.absolute()), OFFLINE).model.shape, **settings)


def first_batch(folder, first=0):
    streams = folder.read_job().inputs.data
    return torch.from_numpy(Samples(job_of(folder), streams, "training", folder.path).share(first, 0)[0])


def our_logits(checkpoint, tokens):
    return whole_model(checkpoint.job, checkpoint_values(checkpoint))(tokens).view(*tokens.shape, -1)
