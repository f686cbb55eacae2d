"""Tiny Hugging Face models of many architectures, each with a padded batch."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZE, LENGTH, WORDS = 4, 10, 50
MASK = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [7], [4], [9]])).long()
CLASSES = torch.arange(SIZE) % 2


def tokens():
    ids = torch.randint(3, WORDS, (SIZE, LENGTH)) * MASK
    return {"input_ids": ids, "attention_mask": MASK, "labels": ids.masked_fill(MASK == 0, -100)}


def waves():
    sound = {"input_values": torch.randn(SIZE, 200), "labels": tokens()["labels"][:, :5]}
    return sound | {"attention_mask": MASK.repeat_interleave(20, 1)}


LM, MLM, SEQ2SEQ, CLASSIFY = "CausalLM", "MaskedLM", "Seq2SeqLM", "SequenceClassification"
IMAGE, SPEECH, CTC = "ImageClassification", "SpeechSeq2Seq", "CTC"
BATCHES = {
    **dict.fromkeys((LM, MLM, SEQ2SEQ), tokens),
    CLASSIFY: lambda: tokens() | {"labels": CLASSES},
    IMAGE: lambda: {"pixel_values": torch.randn(SIZE, 3, 16, 16), "labels": CLASSES},
    SPEECH: lambda: {"input_features": torch.randn(SIZE, 8, 20), "labels": tokens()["labels"]},
    CTC: waves,
}


def sizes(*bases, **own):
    return {key: value for base in (*bases, own) for key, value in base.items()}


BASE = sizes(hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
TEXT = sizes(BASE, vocab_size=WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2)
BERT = sizes(TEXT, intermediate_size=32)
LLAMA = sizes(BERT, num_key_value_heads=1)
EXPERTS = sizes(LLAMA, num_experts_per_tok=2, moe_intermediate_size=8)
DECODER = sizes(decoder_ffn_dim=32, decoder_layers=1, decoder_attention_heads=2)
BART = sizes(TEXT, DECODER, encoder_ffn_dim=32, decoder_start_token_id=1)
RELATIVE = sizes(relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"])
STAGES = sizes(image_size=16, patch_size=2, embed_dim=8, depths=[2, 1])
FILTERS = sizes(conv_dim=[8, 8], conv_kernel=[10, 3], conv_stride=[5, 2], mask_time_prob=0.0)
POSITIONS = sizes(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)

ZOO = {
    "gpt2": (LM, TEXT),
    "llama": (LM, LLAMA),
    "qwen2": (LM, sizes(LLAMA, tie_word_embeddings=True)),
    "mistral": (LM, sizes(LLAMA, sliding_window=4)),
    "gemma2": (LM, sizes(LLAMA, head_dim=8, sliding_window=4)),
    "phi3": (LM, LLAMA),
    "opt": (LM, sizes(TEXT, ffn_dim=32, word_embed_proj_dim=16)),
    "bloom": (LM, TEXT),
    "falcon": (LM, TEXT),
    "gpt_neox": (LM, BERT),
    "mixtral": (LM, sizes(EXPERTS, num_local_experts=4)),
    "qwen2_moe": (LM, sizes(EXPERTS, num_experts=4, shared_expert_intermediate_size=8)),
    "mamba": (LM, sizes(TEXT, state_size=4)),
    "t5": (SEQ2SEQ, sizes(TEXT, d_kv=8, d_ff=32, num_decoder_layers=1, decoder_start_token_id=0)),
    "bart": (SEQ2SEQ, BART),
    "whisper": (SPEECH, sizes(BART, num_mel_bins=8, max_source_positions=10)),
    "bert": (MLM, BERT),
    "roberta": (CLASSIFY, BERT),
    "deberta-v2": (CLASSIFY, sizes(BERT, RELATIVE, pooler_hidden_size=16)),
    "distilbert": (CLASSIFY, sizes(TEXT, hidden_dim=32)),
    "modernbert": (MLM, sizes(BERT, local_attention=4, cls_token_id=1, sep_token_id=2)),
    "vit": (IMAGE, sizes(BASE, intermediate_size=32, image_size=16, patch_size=4)),
    "swin": (IMAGE, sizes(STAGES, num_heads=[2, 2], window_size=4)),
    "convnext": (IMAGE, sizes(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
    "wav2vec2": (CTC, sizes(BERT, FILTERS, POSITIONS)),
}


def build(kind, dropout=False, **options):
    """The model in training mode, its loss and a batch."""
    head, settings = ZOO[kind]
    config = transformers.AutoConfig.for_model(kind, **settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float) and not dropout:
            setattr(config, key, 0.0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, **options).train()
    return model, lambda batch: model(**batch).loss, BATCHES[head]()
