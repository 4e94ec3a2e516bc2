# What fp8conv knows of model families. A header cannot tell a linear layer from an embedding or a
# router, so a weight is quantized only if its name is under `linear` and nothing here keeps it.
# A name is the tail of a module's name, in whole segments; # stands for a number.
# tests/test_family_table.py checks this file against every architecture in transformers.

linear: [
  # Attention.
  q_proj, k_proj, v_proj, o_proj, out_proj, qkv_proj, query, key, value, query_key_value, W_pack,
  wq, wk, wv, wo, wqkv, Wqkv, Wo, q, k, v, o, q_lin, k_lin, v_lin, out_lin, qkv, attn.proj,
  query_proj, key_proj, self.value_proj, att_proj, attn_out, c_attn,
  q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, wq_a, wq_b, wkv_a_with_mqa, wkv_b,
  attn.wkv, wo_a, wo_b,
  # Linear attention and Mamba.
  in_proj_qkv, in_proj_z, in_proj_qkvz,
  # Feed-forward.
  gate_proj, up_proj, down_proj, gate_up_proj, w1, w2, w3, wi, wi_0, wi_1, Wi, fc1, fc2, dense,
  dense_h_to_4h, dense_4h_to_h, c_fc, c_proj, c_fc_0, c_fc_1, fc_in, fc_out, lin1, lin2, ffn,
  dense1, dense2, ffn_output, ff_proj, ff_out, intermediate_dense, output_dense, linear1, linear2,
  shared_mlp.input_linear, shared_mlp.output_linear,
  # Diffusion transformers: Flux, SD3 and Wan, under their own names and under diffusers'.
  img_attn.proj, txt_attn.proj, img_mlp.#, txt_mlp.#, attn2.proj, ffn.#,
  to_q, to_k, to_v, to_out.#, add_q_proj, add_k_proj, add_v_proj, to_add_out, net.#.proj, net.#,
  proj_mlp, single_transformer_blocks.#.proj_out, k_img, v_img,
]

# The first entry that fits decides. `names` are tails; `within` is a regex for any one segment.
# `only` and `unless` list model types. roles.py has each role's reason for being kept.
keep:
  - role: EMBEDDING
    names: [embed_tokens, embed_tokens_per_layer, word_embeddings, wte, wpe, shared, tok_embeddings,
      embed_in, embed, embeddings, embedding, token_embedding, position_embedding, position_embeddings,
      embed_positions, token_type_embeddings, relative_attention_bias, pos_embed]
  - role: TOWER
    within: '.*(vision|visual|audio|image|video|speech_enc|projector|perceiver|resampler).*|vit|vpm|apm|qformer|connector|merger|aligner|mlp1|sam_model'
    unless: [clip_vision_model, siglip_vision_model, siglip2_vision_model]
  - role: HEAD
    names: [lm_head, embed_out, output, head, score, classifier, qa_outputs, lm_head.dense,
      predictions.decoder, shared_head.head]
  - role: ROUTER
    names: [gate, router, router.layer, router.proj, router.classifier, gate.wg, shared_expert_gate]
  - role: PREDICTION
    names: [eh_proj, mtp.fc, e_proj, h_proj]
  - role: INDEXER
    names: [weights_proj, indexer.wk]
  - role: COMPRESSOR
    names: [compressor.wkv, compressor.wgate]
  - role: RECURRENT
    names: [in_proj_a, in_proj_b, in_proj_ba, b_proj, f_a_proj, f_b_proj, g_a_proj, g_b_proj, dt_proj,
      x_proj, in_proj, mixer.out_proj, mamba.out_proj]
  - role: MODULATION
    within: 'img_mod|txt_mod|modulation|adaLN_modulation|norm1|norm1_context|norm_out'
  - role: BESIDE_DENOISER
    within: 'text_encoders|cond_stage_model|conditioner|first_stage_model|vae'
  - role: SHARED
    within: 'shared_transf|shared_transformer'
  - role: INTEGER_LAYER
    within: '.*'
    only: [ibert]
  - role: CONV1D
    names: [c_attn, c_fc, c_proj, q_attn]
    only: [gpt2, gpt-sw3, openai-gpt, imagegpt, clvp, decision_transformer, btlm, jais]

# Engines fuse these into one layer if they are siblings. They also fuse all of a layer's experts.
fused:
  - [q_proj, k_proj, v_proj]
  - [query, key, value]
  - [wq, wk, wv]
  - [q, k, v]
  - [gate_proj, up_proj]
  - [w1, w3]
  - [wi_0, wi_1]
  - [c_fc_0, c_fc_1]
  - [q_a_proj, kv_a_proj_with_mqa]
  - [wq_a, wkv_a_with_mqa, wkv]
  - [in_proj_qkv, in_proj_z]
  - [in_proj_b, in_proj_a]

# Tensor parallelism cuts most weights by rows. It cuts these by columns, or not at all.
split_by_columns: [o_proj, out_proj, wo, Wo, o, out_lin, attn_out, down_proj, w2, fc2, dense_4h_to_h,
  wo_b, dense, c_proj, fc_out, lin2, ff_out, output_linear]
not_split: [q_a_proj, kv_a_proj_with_mqa, wq_a, wkv_a_with_mqa, wkv]

# Layers that engines take quantized only in some groups. In any other, they are kept.
only_groups:
  - reason: SGLang reorders its rows but not their scales
    families: [llama4, llama4_text]
    names: [q_proj, k_proj]
    groups: [tensor, 128x128]
  - reason: engines run it as a batch of matrices, with 128x128 scales only
    families: [deepseek_v4, deepseek_v41]
    names: [wo_a]
    groups: [128x128]

# Heads that may share the embedding's weight. They then have no tensor, yet must be listed as
# unquantized. lm_head always is.
heads:
  proj_out: [whisper, canary, cohere_asr_v2, moonshine]
  cls.predictions.decoder: [bert, big_bird, blip, deberta, deberta-v2, ernie, fnet, layoutlm,
    megatron-bert, mobilebert, mra, nomic_bert, nystromformer, roc_bert, roformer, squeezebert, tapas, yoso]
  lm_head.decoder: [bert-generation, camembert, data2vec-text, esm, gte, ibert, jina_embeddings_v3,
    longformer, luke, mpnet, roberta, roberta-prelayernorm, xlm-roberta, xlm-roberta-xl, xmod]
  predictions.decoder: [albert]
  entity_predictions.decoder: [luke]
  output_projection: [biogpt, trocr, fsmt]
  generator_lm_head: [convbert, electra]
  vocab_projector: [distilbert]
  pred_layer.proj: [flaubert, xlm]
  embed_out: [gpt_neox, gpt_neox_japanese]
  decoder: [modernbert, modernbert-decoder]
  lm_head.out_proj: [t5gemma, t5gemma2]
  ctc_head: [granite_speech5_ctc]
  unembedding_projection: [neomme]
  fine_acoustics.lm_heads.#: [bark]
  decoder.bbox_embed.layers.#: [pp_doclayout_v3]
  decoder.class_embed: [pp_doclayout_v3]

# transformers splits or merges these layers as it loads them, and would lose their scales.
split:
  gte: [attention.qkv_proj]
  hrm_text: [mlp.gate_up_proj]
  jina_embeddings_v3: [mixer.Wqkv]
  minimax_m3_vl: [shared_experts.gate_proj, shared_experts.up_proj]
  molmo2_text: [mlp.ff_proj, self_attn.att_proj]
  molmo3_text: [att_proj, ff_proj]
  nomic_bert: [attn.Wqkv]
  param2moe: [attention.query_key_value]
  radio: [attn.qkv]
  sarvam_moe: [attention.query_key_value]
  tipsv2_vision_model: [attn.qkv]

# Families whose `experts.gate_up_proj` and `experts.down_proj` stack all experts, gate before up,
# and whose loaders take one weight per expert. `rows` is [experts, out, in].
stacked:
  rows: [qwen2_moe, qwen3_moe, qwen3_next, qwen3_5_moe, qwen3_5_moe_text, qwen3_vl_moe,
    qwen3_vl_moe_text, glm4_moe, deepseek_v2, deepseek_v3, olmoe]
  transposed: [llama4, llama4_text, qwen3_vl_moe, qwen3_vl_moe_text]
  interleaved: [gpt_oss]
# transformers builds these families' experts one by one whenever the model is quantized.
always_split: [llama4, llama4_text]
# transformers has no rule for loading these families' experts one by one.
never_split: [qwen3_vl_moe, qwen3_vl_moe_text, gemma4, gemma4_text, diffusion_gemma, granitemoe_swa,
  hy_v4, hy_v4_vl, hy_v4_vl_text, inkling_text, lara_mini, mistral4, muse_spark, muse_spark_text,
  zaya]
# vLLM takes these families' experts for FP4 unless the config's `expert_dtype` says otherwise.
needs_expert_dtype: [deepseek_v4, deepseek_v41]
# vLLM quantizes these families' routers unless the config says not to.
quantizes_routers: [qwen3_moe]
# These families' tensors rightly differ from what their configs seem to say, so verify does not
# hold the one against the other.
irregular: [blip_2_qformer, dory, evolla, fun_asr_nano_encoder, higgs_audio_v2, kolibri1_1, mimi,
  mimi_decoder, mimo_v2_flash, molmo2, molmo2_text, molmo3, molmo3_text,
  nemotron3_5_transcribe_word_timestamp, zamba, zamba2]
