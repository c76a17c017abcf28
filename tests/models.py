"""Unmodified transformers models, at a tiny size and without dropout."""

import transformers as hf

VOCABULARY = 101
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
_DECODER = {**_SIZES, "intermediate_size": 32, "num_key_value_heads": 1}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


MODELS = {
    "GPT-2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**_SIZES, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    ),
    "Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER)),
    "T5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            **_SIZES,
            d_kv=8,
            d_ff=32,
            num_decoder_layers=1,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )
    ),
    "Qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**_DECODER)),
    "Granite": lambda: hf.GraniteForCausalLM(hf.GraniteConfig(**_DECODER, logits_scaling=0.1)),
    "Gemma 2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**_DECODER, head_dim=8, final_logit_softcapping=0.3)
    ),
    "BERT": lambda: hf.BertForMaskedLM(
        hf.BertConfig(**_SIZES, **_NO_DROPOUT, intermediate_size=32)
    ),
}
